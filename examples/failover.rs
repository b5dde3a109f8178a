//! Shows a replicated timer that keeps firing after the process that owns it is killed.
//!
//! One process takes a phone call and bills it every second with a replicated timer. That process is killed. A second
//! process adopts the call, loads its state and continues billing. Run it with `cargo run --example failover`.

use std::collections::HashMap;
use std::error::Error;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use fusee::{Engine, Handler, Job, NewTimer, Session, Settings};
use serde::{Deserialize, Serialize};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
struct Bill {
    call: String,
}

impl Job for Bill {
    const TYPE: &str = "bill";
}

fn main() -> Result<()> {
    if let [_, name, folder] = &std::env::args().collect::<Vec<_>>()[..] {
        return serve(name.clone(), folder.into());
    }
    let folder = tempfile::tempdir()?;
    let mut standby = spawn("standby", folder.path())?;
    relay(&mut standby, 1)?;
    let mut primary = spawn("primary", folder.path())?;
    relay(&mut primary, 4)?;
    println!("--- killing the primary ---");
    primary.kill()?;
    primary.wait()?;
    relay(&mut standby, 4)?;
    standby.kill()?;
    standby.wait()?;
    Ok(())
}

/// Runs one instance. Files stand in for the key/value store that would hold each call's state.
fn serve(name: String, folder: PathBuf) -> Result<()> {
    let calls = Arc::new(Mutex::new(HashMap::<String, u32>::new()));
    let settings = Settings::builder()
        .set("fusee.dataSource.url", format!("sqlite://{}", folder.join("calls.db").display()))
        .set("fusee.instanceTimeout", "PT2S")
        .build()?;

    let (in_memory, store, instance) = (calls.clone(), folder.clone(), name.clone());
    let bill = Handler::blocking(move |Bill { call }, context| {
        let mut calls = in_memory.lock().unwrap();
        let seconds = calls.get_mut(&call).ok_or("the call's state is not here")?;
        *seconds += 1 + u32::try_from(context.firing().map_or(0, |firing| firing.missed))?;
        std::fs::write(store.join(&call), seconds.to_string())?;
        println!("{instance}: {call} is billed for {seconds} s");
        Ok(())
    });
    let (in_memory, instance) = (calls.clone(), name.clone());
    let builder = Engine::builder(&settings).handler(bill).on_adoption(move |ownership| {
        let call = ownership.session().to_string();
        let seconds = std::fs::read_to_string(folder.join(&call))?.parse()?;
        println!("{instance}: adopted {call}, with {seconds} s billed");
        in_memory.lock().unwrap().insert(call, seconds);
        Ok(())
    });
    let engine = builder.open()?;
    println!("{name}: ready");

    if name == "primary" {
        let call = "call-42".to_owned();
        let ownership = engine.client().sessions().claim(&call)?;
        calls.lock().unwrap().insert(call.clone(), 0);
        let timer = NewTimer::new(&Bill { call }, "R/PT1S".parse()?);
        engine.client().local_timers().arm_for(Session::Replicated(Some(&ownership)), 1, timer)?;
    }
    // Keep running until the parent process closes this one's standard input.
    std::io::stdin().lines().next();
    Ok(())
}

fn spawn(name: &str, folder: &Path) -> Result<Child> {
    Ok(Command::new(std::env::current_exe()?)
        .arg(name)
        .arg(folder)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?)
}

/// Prints an instance's next lines.
fn relay(instance: &mut Child, lines: usize) -> Result<()> {
    let mut output = BufReader::new(instance.stdout.as_mut().ok_or("no output")?).lines();
    for _ in 0..lines {
        println!("{}", output.next().ok_or("the instance ended")??);
    }
    Ok(())
}
