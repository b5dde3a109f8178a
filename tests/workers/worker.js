// A worker on Camunda's own client. Each task's variable `action` says what it does.
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { BasicAuthInterceptor, Client, Variables } from "camunda-external-task-client-js";

const [baseUrl, workerId, password] = process.argv.slice(1);
const lockDuration = 1500;
const interceptors = new BasicAuthInterceptor({ username: "worker", password });
const client = new Client({ baseUrl, workerId, interceptors, lockDuration, interval: 10, asyncResponseTimeout: 20000 });
const seen = new Set();

client.subscribe("resize", async ({ task, taskService }) => {
  const { action, size, big, ratio } = task.variables.getAll();
  if (action === "refuse") {
    return taskService.handleBpmnError(task, "TOO_LARGE", "no");
  }
  if (action === "fail twice" && task.retries !== 1) {
    return taskService.handleFailure(task, { errorMessage: "busy", retries: (task.retries ?? 3) - 1, retryTimeout: 10 });
  }
  if (action === "hang in the first" && workerId === "first") {
    return console.log("hanging");
  }
  if (action === "outlast the lock" || action === "wait for input") {
    if (seen.has(task.id)) {
      return taskService.handleBpmnError(task, "LOCK_WAS_NOT_EXTENDED");
    }
    await taskService.extendLock(task, 60000);
    seen.add(task.id);
    await (action === "wait for input" ? endOfInput() : setTimeout(lockDuration + 300));
  }
  const result = { by: workerId, size: { w: size.w * 2 }, big: big + 1, ratio: ratio / 2 };
  await taskService.complete(task, new Variables().setAll(result));
});

function endOfInput() {
  console.log("waiting");
  return once(process.stdin.resume(), "end");
}
