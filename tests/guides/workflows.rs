//! The examples of workflows and results.

use uuid::Uuid;

use super::*;

const DAY: Duration = Duration::from_secs(86_400);
const LIST_PRICE: u64 = 100;

#[rustfmt::skip]
#[derive(Serialize, Deserialize)]
struct Order { number: i32, cents: u64 }

impl Job for Order {
    const TYPE: &str = "order";
}

async fn order(order: Order, flow: Workflow) -> JobResult<String> {
    let payment = flow.step("charge", |context| charge(order.cents, context.idempotency_key())).await?;
    flow.compensate(flow.step("refund", move |context| refund(payment, context.idempotency_key())));

    match flow.signal_within("approval", 3 * DAY).await? {
        Some(true) => flow.step("ship", |context| ship(order.number, context.idempotency_key())).await,
        Some(false) => Err(JobError::give_up("the order was rejected")),
        None => Err(JobError::give_up("nobody approved the order in time")),
    }
}

async fn charge(_cents: u64, key: Uuid) -> JobResult<Uuid> {
    Ok(key)
}

async fn refund(_payment: Uuid, _key: Uuid) -> JobResult {
    Ok(())
}

async fn ship(number: i32, _key: Uuid) -> JobResult<String> {
    Ok(format!("parcel {number}"))
}

async fn fetch_quote() -> JobResult<u64> {
    Err("the supplier is down".into())
}

async fn check_for_fraud() -> JobResult {
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Plan {
    cents: u64,
}

impl Job for Plan {
    const TYPE: &str = "plan";
}

#[test]
#[rustfmt::skip]
fn results_of_a_workflow_and_of_a_job() -> Checked {
    fn count_pages(_: Report, context: &Context) -> JobResult<u32> {
        context.report_progress("half done")?;
        Ok(12)
    }

    let (_folder, settings) = in_new_folder();
    let builder = Engine::builder(&settings).handler(Handler::workflow(order));
    let engine = builder.handler(Handler::blocking_with_result(count_pages)).open()?;
    let client = engine.client();

    let id = client.enqueue(NewJob::new(&Order { number: 7, cents: 1999 }).keep_result())?;
    client.signal(id, Signal::new("approval", true))?;
    let tracking_number: String = client.wait_for(id, Duration::from_secs(60))?;

    let id = client.enqueue(NewJob::new(&Report {}).keep_result())?;
    let pages: u32 = client.wait_for(id, Duration::from_secs(60))?;

    assert_eq!((&*tracking_number, pages), ("parcel 7", 12));
    Ok(())
}

#[test]
fn a_signal_in_a_transaction() -> Checked {
    let mut test = with_handlers([Handler::workflow(order)]);
    let client = test.client().clone();
    client.enqueue(NewJob::new(&Order { number: 7, cents: 1999 }).unique("order 7"))?;
    let approve = |connection: &mut SqliteConnection| -> Result<bool> {
        let approval = Signal::new("approval", true).once("request 5512");
        let is_first = client.within(connection).signal(Recipient::unique("order 7"), approval)?;
        Ok(is_first)
    };
    assert_eq!([client.transaction(approve)?, client.transaction(approve)?], [true, false]);
    assert_eq!(finished(&test.run_due()), ["order"]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn retries_children_races_and_changes() -> Checked {
    async fn everything(_: Report, flow: Workflow) -> JobResult<(u64, Vec<u32>)> {
        let quote = flow.step("quote", |_| fetch_quote()).retry("R3/PT10S".parse()?).timeout(Duration::from_secs(5)).await;
        let price = quote.unwrap_or(LIST_PRICE);

        if flow.changed("fraud check") {
            flow.step("check", |_| check_for_fraud()).await?;
        }

        let parcels = 1..4;
        let weights: Vec<u32> = flow.all(parcels.map(|parcel| flow.run("pack", Pack { order: parcel }))).await?;
        flow.race(flow.signal("picked up"), flow.sleep("give up", DAY)).await?;
        flow.detach("receipt", SendReceipt { order: 7 }).await?;
        Ok((price, weights))
    }

    let weigh = Handler::blocking_with_result(|job: Pack, _| Ok(job.order * 10));
    let mut test = with_handlers([Handler::workflow(everything), weigh]);
    let id = test.client().enqueue(NewJob::new(&Report {}).keep_result())?;
    test.advance(DAY + HOUR);
    assert_eq!(test.client().wait_for::<(u64, Vec<u32>)>(id, Duration::ZERO)?, (LIST_PRICE, vec![10, 20, 30]));
    test.assert_enqueued(&SendReceipt { order: 7 });
    Ok(())
}

#[test]
fn a_loop_without_end() -> Checked {
    async fn subscription(plan: Plan, flow: Workflow) -> JobResult {
        flow.step("bill", |context| charge(plan.cents, context.idempotency_key())).await?;
        match flow.signal_within::<()>("unsubscribe", 30 * DAY).await? {
            Some(()) => Ok(()),
            None => flow.start_afresh(plan).await,
        }
    }

    let mut test = with_handlers([Handler::workflow(subscription)]);
    let id = test.client().enqueue(Plan { cents: 500 })?;
    assert_eq!(finished(&test.advance(365 * DAY)), [""; 0]);
    let steps = test.client().jobs().steps(id, None, 100)?;
    assert_eq!(steps.iter().filter(|step| step.name == "bill").count(), 1);
    test.client().signal(id, Signal::new("unsubscribe", ()))?;
    assert_eq!(finished(&test.run_due()), ["plan"]);
    Ok(())
}

#[test]
fn an_order_that_nobody_approves_is_refunded() {
    let mut test = TestEngine::new(|engine| engine.handler(Handler::workflow(order)));
    let id = test.client().enqueue(Order { number: 7, cents: 1999 }).unwrap();
    test.crash_before("charge");
    test.advance(3 * DAY);

    let steps = test.client().jobs().steps(id, None, 100).unwrap();
    assert!(steps.iter().any(|step| step.name == "refund" && step.state == StepState::Done));
}
