//! The shop's own tables. They live in the same database as the jobs, so one commit can change both.

use diesel::connection::SimpleConnection;
use diesel::prelude::*;

pub const OPENING_STOCK: i32 = 1000;

diesel::table! {
    orders (id) {
        id -> Integer,
        stage -> Integer,
        booking_attempts -> Integer,
    }
}

diesel::table! {
    /// Every change of stock. It has no unique key, so a step that ran twice would show.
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
    Shipped,
    Cancelled,
}

pub fn create_tables(db: &mut SqliteConnection) -> QueryResult<()> {
    db.batch_execute(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, stage INTEGER NOT NULL, booking_attempts INTEGER NOT NULL DEFAULT 0);
         CREATE TABLE movements (order_id INTEGER NOT NULL, units INTEGER NOT NULL)",
    )
}

pub fn add_order(db: &mut SqliteConnection, order: i32) -> QueryResult<()> {
    diesel::insert_into(orders::table)
        .values((orders::id.eq(order), orders::stage.eq(Stage::Placed as i32)))
        .execute(db)
        .map(drop)
}

/// False if the order was not at `from`, which is how a payment and its deadline find out who came first.
pub fn advance(db: &mut SqliteConnection, order: i32, from: Stage, to: Stage) -> QueryResult<bool> {
    let at_stage = orders::table.find(order).filter(orders::stage.eq(from as i32));
    Ok(diesel::update(at_stage).set(orders::stage.eq(to as i32)).execute(db)? == 1)
}

pub fn note_booking(db: &mut SqliteConnection, order: i32, attempts: i32) -> QueryResult<()> {
    diesel::update(orders::table.find(order)).set(orders::booking_attempts.eq(attempts)).execute(db).map(drop)
}

pub fn move_stock(db: &mut SqliteConnection, order: i32, units: i32) -> QueryResult<()> {
    diesel::insert_into(movements::table)
        .values((movements::order_id.eq(order), movements::units.eq(units)))
        .execute(db)
        .map(drop)
}
