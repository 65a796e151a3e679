const { Pool } = require("pg");

async function queryOrders() {
  const pool = new Pool({ connectionString: process.argv[2] });
  const client = await pool.connect();
  const code = await client.query("SELECT * FROM payroll WHERE salary = $1", ["x"]).catch((error) => error.code);
  const { rows } = await client.query({ name: "find", text: "SELECT item FROM orders WHERE id = $1", values: [2] });
  console.log(code, rows[0].item);
  client.release();
  await pool.end();
}

queryOrders();
