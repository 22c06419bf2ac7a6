// Stock. A saga step: /reserve takes units off the shelf, and /release puts them back.

import { createServer, type IncomingMessage } from "node:http";
import { json } from "node:stream/consumers";
import pg from "pg";

interface Answer {
  status: number;
  body: string;
}

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
pool.on("error", console.error);

async function take(db: pg.PoolClient, units: number): Promise<Answer> {
  const { rowCount } = await db.query("UPDATE shelf SET units = units - $1 WHERE units >= $1", [units]);
  return rowCount ? { status: 200, body: "{}" } : { status: 422, body: '{"error": "out of stock"}' };
}

async function guardStep(request: IncomingMessage, effect: (db: pg.PoolClient) => Promise<Answer>): Promise<Answer> {
  const step = [request.headers["saga-step-id"], request.headers["saga-phase"]];
  const db = await pool.connect();
  try {
    await db.query("BEGIN");
    const { rows } = await db.query<Answer & { verdict: string }>("SELECT * FROM estorno.step_begin($1, $2)", step);
    let answer: Answer = rows[0];
    if (rows[0].verdict === "run") {
      answer = await effect(db);
      await db.query("SELECT estorno.step_finish($1, $2, $3, $4)", [...step, answer.status, answer.body]);
    }
    await db.query("COMMIT");
    db.release();
    return answer;
  } catch (error) {
    db.release(true); // Closing the connection rolls back.
    throw error;
  }
}

async function answer(request: IncomingMessage): Promise<Answer> {
  const { units } = (await json(request)) as { units: number };
  if (request.url === "/reserve") return guardStep(request, (db) => take(db, units));
  if (request.url === "/release") return guardStep(request, (db) => take(db, -units));
  return { status: 404, body: "{}" };
}

await pool.query("CREATE TABLE IF NOT EXISTS shelf AS SELECT 100 AS units");
createServer(async (request, response) => {
  const { status, body } = await answer(request).catch((error: unknown): Answer => {
    console.error(error);
    return { status: 500, body: "{}" };
  });
  response.writeHead(status, { "Content-Type": "application/json" }).end(body);
}).listen(Number(process.env.PORT), "127.0.0.1");
