// DBOS is a library, so it gets the HTTP front that the others have.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { DBOS } from "@dbos-inc/dbos-sdk";
import { runOrder } from "./order.mjs";

/** @param {import("./order.mjs").Order} order */
const run = (order) => runOrder(order, (name, work) => DBOS.runStep(work, { name }));
const workflow = DBOS.registerWorkflow(run, { name: "order" });
DBOS.setConfig({ name: "bench", systemDatabaseUrl: process.env.DATABASE, logLevel: "warn" });
await DBOS.launch();

const server = createServer({ keepAliveTimeout: 120_000 }, async (request, response) => {
  if (request.method === "POST") {
    const order = /** @type {import("./order.mjs").Order} */ (await json(request));
    const started = await DBOS.startWorkflow(workflow, { workflowID: order.id })(order);
    response.write(JSON.stringify(await started.getResult()));
  }
  response.end();
});
server.listen(8090, "127.0.0.1");
