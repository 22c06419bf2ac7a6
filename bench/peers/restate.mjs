// The service that Restate's server calls. A workflow, since a saga has an id and runs once.
import { createServer } from "node:http2";
import { createEndpointHandler, workflow } from "@restatedev/restate-sdk";
import { runOrder } from "./order.mjs";

/**
 * @param {import("@restatedev/restate-sdk").WorkflowContext} context
 * @param {import("./order.mjs").Order} order
 */
const run = (context, order) => runOrder(order, (name, work) => context.run(name, work));
const services = [workflow({ name: "Order", handlers: { run } })];
createServer(createEndpointHandler({ services })).listen(9080, "127.0.0.1");
