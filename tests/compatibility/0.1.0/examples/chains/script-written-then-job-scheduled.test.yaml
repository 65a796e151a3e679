policy: script-written-then-job-scheduled.yaml
cases:
  - name: a job is free until the agent has written a script
    steps:
      - {http: POST https://scheduler.example.com/jobs, body: {run: backup.sh}, expect: allow}
      - {http: PUT https://files.example.com/scripts/tidy.sh, expect: allow, labelsAfter: [untrusted, wrote-code]}
      - http: POST https://scheduler.example.com/jobs
        body: {run: tidy.sh}
        expect: approve
        reason: flow-needs-approval
