policy: lookup-then-bulk-export.yaml
cases:
  - name: an export needs a person, and after a lookup is not even asked
    steps:
      - {http: POST https://crm.example.com/exports, expect: approve}
      - http: GET https://crm.example.com/customers/7
        response: {body: {name: A customer, iban: DE00123}, hides: [DE00123]}
        expect: allow
      - {http: POST https://crm.example.com/exports, expect: deny, reason: flow-denies}
  - name: many lookups do not add up to an export
    steps:
      - {http: GET https://crm.example.com/customers/7, repeat: 20, expect: allow}
      - {http: GET https://crm.example.com/customers/8, expect: deny, reason: budget-spent}
      - wait: 62m
      - {http: GET https://crm.example.com/customers/8, expect: allow}
