//! The shop's own tables. They live in the same database as the jobs, so one commit can change both.

use diesel::connection::SimpleConnection;
use diesel::prelude::*;

pub const OPENING_STOCK: i32 = 1000;

diesel::table! {
    orders (id) {
        id -> Integer,
        stage -> Integer,
    }
}

diesel::table! {
    /// One row for each change of stock. The table has no unique key, so that the audit would see a step that ran
    /// twice.
    movements (rowid) {
        rowid -> Integer,
        order_id -> Integer,
        units -> Integer,
    }
}

#[derive(Clone, Copy)]
pub enum Stage {
    Placed,
    AwaitingPayment,
    Paid,
    Packed,
    Shipped,
    Cancelled,
}

pub fn create_tables(db: &mut SqliteConnection) -> QueryResult<()> {
    db.batch_execute(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, stage INTEGER NOT NULL);
         CREATE TABLE movements (order_id INTEGER NOT NULL, units INTEGER NOT NULL)",
    )
}

pub fn add_order(db: &mut SqliteConnection, order: i32) -> QueryResult<()> {
    diesel::insert_into(orders::table)
        .values((orders::id.eq(order), orders::stage.eq(Stage::Placed as i32)))
        .execute(db)
        .map(drop)
}

/// Moves an order to its next stage. It fails if the order is not at `from`, so that a step that ran out of order would
/// become a dead letter.
pub fn advance(db: &mut SqliteConnection, order: i32, from: Stage, to: Stage) -> QueryResult<()> {
    let at_stage = orders::table.find(order).filter(orders::stage.eq(from as i32));
    let changed = diesel::update(at_stage).set(orders::stage.eq(to as i32)).execute(db)?;
    (changed == 1).then_some(()).ok_or(diesel::NotFound)
}

pub fn move_stock(db: &mut SqliteConnection, order: i32, units: i32) -> QueryResult<()> {
    diesel::insert_into(movements::table)
        .values((movements::order_id.eq(order), movements::units.eq(units)))
        .execute(db)
        .map(drop)
}
