//! Tenants' limits and batches, by the test's clock.

use std::sync::Arc;
use std::time::Duration;

use fusee::{BatchJob, Handler, ListenerPort, NewJob, TestEngine};
use parking_lot::Mutex;

use crate::{DAY, Order};

#[test]
fn each_tenant_runs_at_its_rate_and_a_stopped_one_does_not_slow_the_clock() {
    let port = ListenerPort::new("p", "default").rate_limit_per_tenant("1/h".parse().unwrap());
    let mut test =
        TestEngine::new(|engine| engine.handler(Handler::blocking(|Order(_), _| Ok(()))).port(port));
    let (began, client) = (test.now(), test.client().clone());
    client.tenants().stop("stopped").unwrap();
    client
        .enqueue_many(["a", "a", "a", "b", "b", "stopped"].map(|it| NewJob::new(Order(1)).tenant(it)))
        .unwrap();
    client.enqueue(NewJob::new(Order(2)).tenant("c").after(DAY)).unwrap();
    let hours = Vec::from_iter(test.advance(365 * DAY).iter().map(|run| (run.at - began).num_hours()));
    assert_eq!(hours, [0, 0, 1, 1, 2, 24]);
}

#[test]
fn a_batch_takes_what_is_due_and_does_not_wait() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let recorded = sizes.clone();
    let record = move |jobs: Vec<BatchJob<Order>>| {
        recorded.lock().push(jobs.len());
        Ok(())
    };
    let mut test =
        TestEngine::new(|engine| engine.handler(Handler::batch(100, Duration::from_secs(60), record)));
    test.client().enqueue_many((0..250).map(Order)).unwrap();
    assert_eq!((test.run_due().len(), sizes.lock().clone()), (250, vec![100, 100, 50]));
}
