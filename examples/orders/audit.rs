//! Checks the shop's tables once every job has run, and prints a summary.

use std::error::Error;
use std::sync::atomic::Ordering::Relaxed;

use diesel::prelude::*;
use fusee::Client;

use crate::shop::{OPENING_STOCK, Stage, movements, orders};
use crate::workflow::{RETRIES, never_pays};

pub fn check(client: &Client, placed: i32) -> Result<(), Box<dyn Error>> {
    let (orders, movements) = client.transaction(|db: &mut SqliteConnection| -> fusee::Result<_> {
        let movements =
            movements::table.select((movements::order_id, movements::units)).order(movements::rowid);
        Ok((orders::table.load::<(i32, i32)>(db)?, movements.load::<(i32, i32)>(db)?))
    })?;
    let (mut shipped, mut cancelled, retries) = (0, 0, RETRIES.load(Relaxed));
    for &(order, stage) in &orders {
        let units: Vec<_> =
            movements.iter().filter(|(id, _)| *id == order).map(|(_, units)| *units).collect();
        match units[..] {
            [-1] if stage == Stage::Shipped as i32 && !never_pays(order) => shipped += 1,
            [-1, 1] if stage == Stage::Cancelled as i32 => cancelled += 1,
            _ => {
                return Err(format!("order {order} is at stage {stage}, and moved stock by {units:?}").into());
            }
        }
    }
    let dead_letters = client.status()?.jobs.dead;
    if shipped + cancelled != placed || dead_letters > 0 {
        return Err(
            format!("{shipped} shipped, {cancelled} cancelled and {dead_letters} dead letters").into()
        );
    }
    let stock = OPENING_STOCK + movements.iter().map(|(_, units)| units).sum::<i32>();
    println!("\n{shipped:>5} orders shipped, after {retries} retries of the carrier");
    println!("{cancelled:>5} orders cancelled at their payment deadline");
    println!("{stock:>5} of {OPENING_STOCK} units left in stock");
    println!("\nEvery order is accounted for, and no step took effect twice.");
    Ok(())
}
