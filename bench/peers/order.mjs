// The order saga, for the peers whose sagas are code.
import { request } from "node:http";

/** @typedef {{ id: string, phase: string, refuse: boolean }} Order */

/**
 * Resolves to whether the participant agreed. `node:http` costs less than `fetch`.
 * @param {Order} order
 * @param {string} step
 * @returns {Promise<boolean>}
 */
function call(order, step) {
  const url = `http://127.0.0.1:8080/${order.phase}/${order.id}/${step}${step === "ship" && order.refuse ? "-refused" : ""}`;
  return new Promise((resolve, reject) => {
    const sent = request(url, { method: "POST" }, (answer) => answer.resume().on("end", () => resolve(answer.statusCode === 200)));
    sent.on("error", reject).end(JSON.stringify(order));
  });
}

/**
 * @param {Order} order
 * @param {(name: string, work: () => Promise<boolean>) => PromiseLike<boolean>} durably
 * @returns {Promise<string>}
 */
export async function runOrder(order, durably) {
  const owed = [];
  for (const step of ["reserve", "charge", "ship"]) {
    if (await durably(step, () => call(order, step))) {
      owed.unshift(`undo-${step}`);
      continue;
    }
    for (const undo of owed) await durably(undo, () => call(order, undo));
    return "compensated";
  }
  return "completed";
}
