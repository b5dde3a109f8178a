//! The steps of an order, each a job with its handler.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use diesel::SqliteConnection;
use fusee::{Client, Context, Handler, Job, JobId, JobResult, NewJob, RetryPolicy};
use serde::{Deserialize, Serialize};

use crate::shop::{self, Stage};

const TIME_TO_PAY: Duration = Duration::from_secs(3);

pub static RETRIES: AtomicU32 = AtomicU32::new(0);

macro_rules! jobs {
    ($($name:ident $fields:tt = $job_type:literal;)*) => {$(
        #[derive(Serialize, Deserialize)]
        struct $name $fields

        impl Job for $name {
            const TYPE: &str = $job_type;
        }
    )*};
}

jobs! {
    ReserveStock { order: i32 } = "reserve-stock";
    Payment { order: i32, deadline: JobId } = "payment";
    PaymentDeadline { order: i32 } = "payment-deadline";
    BookCarrier { order: i32 } = "book-carrier";
    Pack { order: i32 } = "pack";
    Ship { order: i32 } = "ship";
}

pub fn handlers() -> [Handler; 6] {
    [
        Handler::transactional(reserve_stock),
        Handler::transactional(take_payment),
        Handler::transactional(cancel_unpaid),
        Handler::asynchronous(book_carrier).retry(RetryPolicy::fixed(5, Duration::from_millis(100))),
        Handler::transactional(pack),
        Handler::transactional(ship),
    ]
}

pub fn never_pays(order: i32) -> bool {
    order % 10 == 0
}

/// Gives a job the order's exclusive key, so that the order's steps never overlap, and its business key, so that
/// operators can find them.
fn step(order: i32, job: impl Into<NewJob>) -> NewJob {
    job.into().exclusive(format!("order {order}")).business_key(order.to_string())
}

/// The order and its first job commit together, so neither can exist without the other.
pub fn place_order(client: &Client, order: i32) -> fusee::Result<()> {
    client.transaction(|db| {
        shop::add_order(db, order)?;
        client.within(db).enqueue(step(order, ReserveStock { order })).map(drop)
    })
}

fn reserve_stock(
    ReserveStock { order }: ReserveStock,
    db: &mut SqliteConnection,
    context: &Context,
) -> JobResult {
    shop::move_stock(db, order, -1)?;
    shop::advance(db, order, Stage::Placed, Stage::AwaitingPayment)?;
    let mut jobs = context.client().within(db);
    let deadline = jobs.enqueue(step(order, PaymentDeadline { order }).after(TIME_TO_PAY))?;
    // In a real shop, the payment provider's webhook would enqueue this.
    if !never_pays(order) {
        jobs.enqueue(step(order, Payment { order, deadline }).after(Duration::from_millis(200)).priority(1))?;
    }
    Ok(())
}

/// One commit cancels the deadline, records the payment and starts the next steps.
fn take_payment(
    Payment { order, deadline }: Payment,
    db: &mut SqliteConnection,
    context: &Context,
) -> JobResult {
    if !context.client().within(db).jobs().cancel(deadline)? {
        // The deadline came first, so a real shop would give the money back.
        return Ok(());
    }
    shop::advance(db, order, Stage::AwaitingPayment, Stage::Paid)?;
    let mut jobs = context.client().within(db);
    let branches = jobs.enqueue_many([NewJob::new(&BookCarrier { order }), step(order, Pack { order })])?;
    jobs.enqueue(step(order, Ship { order }).after_all(branches))?;
    Ok(())
}

fn cancel_unpaid(
    PaymentDeadline { order }: PaymentDeadline,
    db: &mut SqliteConnection,
    _: &Context,
) -> JobResult {
    shop::advance(db, order, Stage::AwaitingPayment, Stage::Cancelled)?;
    Ok(shop::move_stock(db, order, 1)?)
}

/// Simulates a call to an outside service. The handler is async, so it holds no thread or transaction while it waits.
async fn book_carrier(BookCarrier { order }: BookCarrier, context: Context) -> JobResult {
    tokio::time::sleep(Duration::from_millis(20)).await;
    if context.attempt() <= order.cast_unsigned() % 3 {
        return Err("the carrier's service is unavailable".into());
    }
    RETRIES.fetch_add(context.attempt() - 1, Relaxed);
    Ok(())
}

fn pack(Pack { order }: Pack, db: &mut SqliteConnection, _: &Context) -> JobResult {
    Ok(shop::advance(db, order, Stage::Paid, Stage::Packed)?)
}

fn ship(Ship { order }: Ship, db: &mut SqliteConnection, _: &Context) -> JobResult {
    Ok(shop::advance(db, order, Stage::Packed, Stage::Shipped)?)
}
