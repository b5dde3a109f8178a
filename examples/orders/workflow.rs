//! The steps of an order, each a job with its handler.

use std::time::Duration;

use diesel::SqliteConnection;
use fusee::{Client, Context, Handler, Job, JobResult, NewJob, RetryPolicy};
use serde::{Deserialize, Serialize};

use crate::shop::{self, Stage};

const TIME_TO_PAY: Duration = Duration::from_secs(3);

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
    Payment { order: i32 } = "payment";
    PaymentDeadline { order: i32 } = "payment-deadline";
    BookCarrier { order: i32 } = "book-carrier";
    Ship { order: i32, booking_attempts: u32 } = "ship";
}

pub fn handlers() -> [Handler; 5] {
    [
        Handler::transactional(reserve_stock),
        Handler::transactional(take_payment),
        Handler::transactional(cancel_if_unpaid),
        Handler::asynchronous(book_carrier).retry(RetryPolicy::fixed(5, Duration::from_millis(100))),
        Handler::transactional(ship),
    ]
}

pub fn never_pays(order: i32) -> bool {
    order % 10 == 0
}

/// The order and its first job commit together, so neither can exist without the other.
pub fn place_order(client: &Client, order: i32) -> fusee::Result<()> {
    client.transaction(|db| {
        shop::add_order(db, order)?;
        client.within(db).enqueue(ReserveStock { order }).map(drop)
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
    jobs.enqueue(NewJob::new(&PaymentDeadline { order }).after(TIME_TO_PAY))?;
    // In a real shop, the payment provider's webhook would enqueue this.
    if !never_pays(order) {
        jobs.enqueue(NewJob::new(&Payment { order }).after(Duration::from_millis(200)).priority(1))?;
    }
    Ok(())
}

fn take_payment(Payment { order }: Payment, db: &mut SqliteConnection, context: &Context) -> JobResult {
    if shop::advance(db, order, Stage::AwaitingPayment, Stage::Paid)? {
        context.client().within(db).enqueue(BookCarrier { order })?;
    }
    Ok(())
}

fn cancel_if_unpaid(
    PaymentDeadline { order }: PaymentDeadline,
    db: &mut SqliteConnection,
    _: &Context,
) -> JobResult {
    if shop::advance(db, order, Stage::AwaitingPayment, Stage::Cancelled)? {
        shop::move_stock(db, order, 1)?;
    }
    Ok(())
}

/// Stands for a call to an outside service. It holds no thread and no transaction while it waits.
async fn book_carrier(BookCarrier { order }: BookCarrier, context: Context) -> JobResult {
    tokio::time::sleep(Duration::from_millis(20)).await;
    if context.attempt() <= order.cast_unsigned() % 3 {
        return Err("the carrier's service is unavailable".into());
    }
    context.client().enqueue_async(Ship { order, booking_attempts: context.attempt() }).await?;
    Ok(())
}

/// `book_carrier` runs at least once, so it might enqueue this twice. The stage makes a second one harmless.
fn ship(Ship { order, booking_attempts }: Ship, db: &mut SqliteConnection, _: &Context) -> JobResult {
    if shop::advance(db, order, Stage::Paid, Stage::Shipped)? {
        shop::note_booking(db, order, booking_attempts.try_into()?)?;
    }
    Ok(())
}
