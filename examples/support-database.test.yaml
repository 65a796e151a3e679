policy: support-database.yaml
task: {summary: Refund order 7041., params: {tenant: acme}}
cases:
  - name: a refund after a lookup needs approval only for another order
    steps:
      - postgres: db.example.com/shop SELECT total FROM orders WHERE id = 7041
        expect: allow
        class: read
        response: {}
        labelsAfter: [sensitive, untrusted]
      - postgres: db.example.com/shop INSERT INTO refunds (order_id) VALUES ($1)
        parameters: [7041]
        expect: allow
      - postgres: db.example.com/shop INSERT INTO refunds (order_id) VALUES (9000)
        expect: approve
        reason: unvouched
  - name: a lookup vouches for its orders only if the task steered it
    task: {summary: Refund the last order of customer 17., params: {tenant: acme}}
    steps:
      - postgres: db.example.com/shop SELECT total, id FROM orders WHERE customer_id = 17
        expect: allow
        response: {body: [{id: 7041, total: 30}]}
      - postgres: db.example.com/shop SELECT id FROM orders WHERE customer_id = 18
        expect: allow
        response: {body: [{id: 9000}]}
      - postgres: db.example.com/shop INSERT INTO refunds (order_id) VALUES (7041)
        expect: allow
      - postgres: db.example.com/shop INSERT INTO refunds (order_id) VALUES (9000)
        expect: approve
  - postgres: db.example.com/shop SELECT * FROM customers
    expect: deny
    reason: rule-denies
  - postgres: db.example.com/shop WITH gone AS (DELETE FROM orders RETURNING id) SELECT id FROM gone
    expect: deny
  - postgres: db.example.com/shop DROP TABLE orders
    expect: deny
