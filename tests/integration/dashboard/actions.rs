//! An action does exactly what its page, or its question on the command line, showed.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;

use fusee::{Action, JobState, NewJob};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};

use super::{HOUR, TASK, dead_letters};
use crate::support::process::fusee;
use crate::support::script::*;
use crate::support::web::{Browser, Site};
use crate::support::*;

crate::tests! {
    all: [
        a_bulk_action_takes_the_filter_on_screen_and_only_the_jobs_that_it_counted,
        disabling_or_resetting_a_task_withdraws_its_extra_runs,
    ],
    sqlite: [
        a_question_about_too_many_jobs_to_list_spares_later_ones,
        the_command_line_cancels_only_the_jobs_that_it_counted,
        a_page_says_when_it_is_held_or_out_of_date,
    ],
}

fn jobs(job_type: &'static str, count: usize) -> impl Iterator<Item = NewJob> {
    std::iter::repeat_n(NewJob::from_json(job_type, "{}"), count)
}

fn a_bulk_action_takes_the_filter_on_screen_and_only_the_jobs_that_it_counted(db: &Db) {
    let mail = db.enqueue_many(jobs("mail", 14).chain(jobs("ship", 18)));
    let (site, browser) = (Site::start(db, &["serve"], &[]), Browser::start(db));
    let cancel_all = || {
        browser.click("option[value=all]");
        browser.click("button[value=cancel]");
    };
    browser.open(&format!("{}/jobs?type=ship", site.url));
    browser.fill("[name=type]", "mail");
    browser.click("#find");
    browser.await_text("14 jobs");
    browser.back();
    browser.await_text("18 jobs");
    // Whether a browser restores the field after Back is its own choice.
    let shown = browser.value("document.querySelector('[name=type]').value");
    cancel_all();
    browser.await_text(if shown == "mail" { "Cancel 14 jobs?" } else { "Cancel 18 jobs?" });

    browser.open(&format!("{}/jobs", site.url));
    browser.fill("[name=type]", "mail");
    cancel_all();
    browser.await_text("Cancel 14 jobs?\nType\nmail");
    db.enqueue_many(jobs("mail", 25));
    db.client().jobs().apply(mail[0], Action::Cancel).unwrap();
    browser.point_at("[name=confirmed]", 2);
    browser.await_text("13 changed, 1 left alone");
    browser.await_text(&format!("there is no job {}", mail[0]));
    assert_eq!(db.counts().ready, 18 + 25);
}

fn a_question_about_too_many_jobs_to_list_spares_later_ones(db: &Db) {
    db.enqueue_many(jobs("mail", 10_050));
    let site = Site::start(db, &["serve"], &[]);
    let question = site.post("jobs", "scope=all&type=mail&action=cancel").text;
    assert_mentions(&question, &["Cancel 10,050 jobs?"]);
    let asked_at = question.split("name=\"asked-at\" value=\"").nth(1).unwrap().split('"').next().unwrap();
    db.enqueue_many(jobs("mail", 250));
    let yes =
        format!("scope=all&type=mail&action=cancel&confirmed=yes&asked-at={}", asked_at.replace('+', "%2B"));
    assert_eq!(site.post("jobs", &yes).location, "jobs?type=mail&changed=10050");
    assert_eq!(db.counts().ready, 250);

    // These were there when the question was asked, but die only afterwards.
    let asked_at = db.client().now().unwrap().to_rfc3339().replace('+', "%2B");
    let fails = fusee::Handler::blocking(|Blank, _| Err("boom".into())).for_type("mail");
    let engine = db.builder("a", &[(RETRY, "R1/PT1S"), (BATCH, "100")]).handler(fails).open().unwrap();
    engine.wait_until_idle().unwrap();
    let yes = format!("scope=all&action=delete&confirmed=yes&asked-at={asked_at}");
    assert_eq!((site.post("jobs", &yes).status, db.counts().dead), (303, 250));
}

fn the_command_line_cancels_only_the_jobs_that_it_counted(db: &Db) {
    db.enqueue_many(jobs("mail", 100));
    let terminal = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    pty::grantpt(&terminal).and_then(|()| pty::unlockpt(&terminal)).unwrap();
    let input = File::open(pty::ptsname(&terminal, []).unwrap().to_str().unwrap()).unwrap();
    let mut command = fusee(db, &[]);
    command.args(["jobs", "cancel", "--all"]).stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut process, mut question, mut terminal) =
        (command.spawn().unwrap(), Vec::new(), File::from(terminal));
    while !question.ends_with(b"[y/N] ") {
        let mut byte = [0];
        process.stderr.as_mut().unwrap().read_exact(&mut byte).unwrap();
        question.extend(byte);
    }
    assert_mentions(String::from_utf8(question).unwrap(), &["cancel 100 "]);
    db.enqueue_many(jobs("mail", 250));
    terminal.write_all(b"y\n").unwrap();
    assert_eq!(process.wait_with_output().unwrap().stdout, b"100 changed\n");
    assert_eq!(db.counts().ready, 250);
}

fn disabling_or_resetting_a_task_withdraws_its_extra_runs(db: &Db) {
    let script = "sh -c 'touch began; until test -e go; do sleep 0.02; done; exit 1'";
    let task = [TASK, ("fusee.handler.nightly.command", script), ("fusee.task.nightly.retry", "R9/PT1H")];
    let site = Site::start(db, &["run"], &task);
    let task = || db.client().tasks().get("nightly").unwrap().unwrap();
    let act = |action| assert_eq!(site.post("tasks", &format!("name=nightly&action={action}")).status, 303);

    // This one is disabled while its run is under way.
    act("run");
    wait_until("the run", || db.folder().join("began").exists());
    act("disable");
    std::fs::write(db.folder().join("go"), "").unwrap();
    wait_until("its failure", || task().last_run.is_some());
    assert_eq!(task().timer.next_at, None);

    for action in ["disable", "reset"] {
        act("run");
        wait_until("a retry to wait", || task().timer.retry_of.is_some());
        act(action);
        assert_eq!((task().timer.retry_of, task().timer.next_at.is_some()), (None, action == "reset"));
    }
}

fn a_page_says_when_it_is_held_or_out_of_date(db: &Db) {
    dead_letters(db, &["first"]);
    let (site, browser) = (Site::start(db, &["serve"], &[]), Browser::start(db));
    browser.open(&format!("{}/dead", site.url));
    browser.point_at("button[value=revive]", 0);
    dead_letters(db, &["second"]);
    browser.await_text("Held");
    browser.point_at("h1", 0);
    browser.await_text("second");

    // A pointer that rests on a button does not hide that the job has ended.
    let id = db.enqueue(blocking(0, &[]).after(HOUR));
    browser.open(&format!("{}/job?id={id}", site.url));
    browser.point_at("#suspend", 2);
    browser.await_text("It is suspended");
    assert_eq!(db.state(id), Some(JobState::Suspended));
    db.client().jobs().cancel(id).unwrap();
    browser.await_text("There is no job");

    site.process.signal(Signal::STOP);
    browser.await_text("the server does not answer");
    assert_eq!(browser.value("document.getElementById('live').textContent"), "Out of date");
    site.process.signal(Signal::CONT);
    wait_until("the page to recover", || browser.value("document.getElementById('stale').hidden") == true);
}
