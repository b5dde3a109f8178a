//! What the pages show: causes, stuck work, workflows and tenants, and what they hide.

use fusee::{
    Access, Dashboard, Handler, Job, JobFilter, JobId, JobState, NewJob, Reason, RetryPolicy, Signal,
    Workflow,
};
use serde::{Deserialize, Serialize};

use super::{HOUR, PAGES, PORT, TASK, assert_fits, dead_letters};
use crate::support::process::Process;
use crate::support::script::*;
use crate::support::web::{Browser, Site};
use crate::support::*;

crate::tests! {
    all: [
        jobs_are_found_by_error_short_id_and_join,
        work_that_nobody_takes_shows,
        a_tenant_at_its_limit_is_shown_and_steered,
    ],
    sqlite: [a_cut_list_says_so, hidden_payloads_show_nowhere],
    postgres: [an_operator_steers_a_workflow_in_a_nested_dashboard],
}

#[derive(Serialize, Deserialize)]
struct Order(String);

impl Job for Order {
    const TYPE: &str = "order";
}

/// Reserves, has a child, waits for the signal `paid`, and fails if that has no amount.
fn ordering() -> Handler {
    Handler::workflow(|Order(item), flow: Workflow| async move {
        for _ in 0..60 {
            flow.step("reserve", |_| std::future::ready(Ok(item.clone()))).await?;
        }
        flow.run::<()>("notify", asynchronous(1, &[])).await?;
        let amount: String = flow.signal("paid").await?;
        let ship = |_| std::future::ready(if amount.is_empty() { Err(item.as_str().into()) } else { Ok(()) });
        flow.step("ship", ship).retry(RetryPolicy::never()).await?;
        Ok(format!("{item} for {amount}"))
    })
}

fn await_payment(db: &Db, id: JobId) {
    wait_until("the wait for the payment", || match db.client().jobs().explain(id).unwrap() {
        Some(Reason::WorkflowWaits { steps, .. }) => steps.iter().any(|step| step.name == "paid"),
        _ => false,
    });
}

fn jobs_are_found_by_error_short_id_and_join(db: &Db) {
    let traceback = |error| format!("Traceback (most recent call last):\n  File \"a.py\", line 1\n{error}");
    let dead = dead_letters(db, &[&traceback("KeyError: 'größe'"), &traceback("OSError: 100% full"), ""]);
    let find =
        |filter| Vec::from_iter(db.client().jobs().find(&filter, None, 9).unwrap().iter().map(|it| it.id));
    let year = db.client().now().unwrap().format("%Y-").to_string();
    for (text, found) in
        [("keyerror: 'größe", &dead[..1]), ("0% f", &dead[1..2]), ("Key_rror", &[]), ("!", &[]), (&year, &[])]
    {
        assert_eq!(
            find(JobFilter { error_text: Some(text.into()), ..JobFilter::default() }),
            found,
            "{text}"
        );
    }
    let members = db.enqueue_many(many(blocking, 0..3, &[]));
    let join = db.enqueue(blocking(9, &[]).after_all(members[..2].iter().copied()));
    assert_eq!(find(JobFilter { member_of: Some(join), ..JobFilter::default() }), members[..2]);

    let site = Site::start(db, &["serve"], &[]);
    assert_mentions(site.page("dead"), &["KeyError: ", "OSError: #% full", "group=no-message"]);
    assert_mentions(site.page(&format!("job?id={join}")), &[&format!("jobs?join={join}")]);
    let short = format!("key={}", members[1].short());
    for (query, id) in
        [("error=FULL", dead[1]), ("state=dead&group=no-message", dead[2]), (&short, members[1])]
    {
        assert_mentions(site.page(&format!("jobs?{query}")), &[">1 job<", &id.short()]);
    }
}

fn a_cut_list_says_so(db: &Db) {
    let errors = Vec::from_iter((1..=201).map(|length| "x".repeat(length % 150) + &"y".repeat(length / 150)));
    dead_letters(db, &Vec::from_iter(errors.iter().map(String::as_str)));
    let site = Site::start(db, &["serve"], &[]);
    assert_mentions(site.page("dead"), &["more groups than these 200"]);
    db.enqueue_many(many(blocking, 0..50, &[]));
    assert!(!site.page("jobs?state=ready").contains("Next page"));
    db.enqueue(blocking(0, &[]));
    assert_mentions(site.page("jobs?state=ready"), &["Next page", ">51 jobs<"]);

    db.enqueue_many(std::iter::repeat_n(NewJob::from_json("mail", "0"), 10_000));
    db.sql("UPDATE {}jobs SET state = 4, cause = 'no mailbox' WHERE job_type = 'mail'");
    assert_mentions(site.page("dead"), &["being grouped"]);
    wait_until("the groups", || ["10,000", "were taken"].iter().all(|text| site.page("dead").contains(text)));
}

fn work_that_nobody_takes_shows(db: &Db) {
    let every_second = (TASK.0, "* * * * * ?");
    let instance = Process::instance(
        db,
        "lost",
        &[("fusee.instanceTimeout", "PT3S"), ("fusee.instanceName", "lost"), every_second],
    );
    db.await_instances(1);
    let running = db.enqueue(blocking(0, &[Step::StubbornGate]));
    db.journal.await_starts(1);
    let site = Site::start(db, &["serve"], &[]);
    assert!(db.client().jobs().cancel(running).unwrap());
    assert_mentions(site.page(&format!("job?id={running}")), &["cancelling"]);
    drop(instance);

    db.enqueue(NewJob::from_json("unknown", "{}").at(db.client().now().unwrap() - 5 * HOUR));
    db.sql("INSERT INTO {}inbox (job_type, payload) VALUES ('mail', '{ }')");
    assert_mentions(site.page("overview"), &["peak 5 h"]);
    assert_mentions(site.page("jobs?state=ready"), &["1 ready mail row"]);
    wait_until("the silence", || site.page("overview").contains("went silent"));
    assert_mentions(site.page("instances"), &["lost", "It did not shut down"]);
    wait_until("the late task", || site.page("tasks").contains("No live instance declares"));
}

fn a_tenant_at_its_limit_is_shown_and_steered(db: &Db) {
    let _engine = db.engine(&[PORT, ("fusee.listenerPort.mail.maxSessionsPerTenant", "2")]);
    let gated = |tenant, count| {
        many(blocking, 0..count, &[Step::Gate]).into_iter().map(move |job| job.queue("mail").tenant(tenant))
    };
    db.enqueue_many(gated("acme", 5).chain(gated("tiny", 1)));
    db.journal.await_starts(3);
    let site = Site::start(db, &["serve"], &[]);
    let page = site.page("tenants");
    assert_mentions(&page, &["2 of 2 in flight", "1 of 2 in flight"]);
    assert!(page.matches("at its limit").count() == 1 && page.find("acme") < page.find("tiny"), "{page}");

    assert_eq!(site.post("tenants", "tenant=acme&action=limit&port=mail&sessions=4&rate=").status, 303);
    db.journal.await_starts(5);
    assert_mentions(site.page("tenants?name=acme"), &["4 of 4 in flight"]);
    assert!(!site.page("tenants?by=held").contains("tiny"));
    site.post("tenants", "tenant=acme&action=limit&port=mail&sessions=&rate=1000/PT1S");
    assert_mentions(site.page("tenants?by=held"), &["4 of 4 in flight", "at most 1000", "value=\"4\""]);
    site.post("tenants", "tenant=acme&action=stop");
    db.journal.open_gate();
    db.await_jobs_left(1);
    assert_mentions(site.page("tenants?by=wait"), &["badge stopped"]);
}

fn hidden_payloads_show_nowhere(db: &Db) {
    let dead = dead_letters(db, &["secret error", "another"])[0];
    let engine = db.builder("a", &QUICK_POLLS).handler(ordering()).open().unwrap();
    let [finished, failed] = ["secret amount", ""].map(|amount| {
        let id = db.enqueue(NewJob::new(Order("secret".into())).metadata("user", "secret").keep_result());
        db.client().signal(id, Signal::new("paid", amount)).unwrap();
        _ = db.client().wait_for::<String>(id, HOUR);
        id
    });
    drop(engine);
    let jobs = [dead, finished, failed].map(|id| format!("job?id={id}"));
    let telling = ["jobs", "dead"].into_iter().chain(jobs.iter().map(String::as_str));

    let site = Site::start(db, &["serve"], &[]);
    telling.clone().for_each(|page| assert_mentions(site.page(page), &["secret"]));
    let site = site.restart(db, &["serve", "--hide-payloads"], &[]);
    telling.chain(PAGES).for_each(|page| assert!(!site.page(page).contains("secret"), "{page}"));
    for query in ["error=secret", "cause=secret+error"] {
        assert_eq!(site.send("GET", &format!("jobs?{query}"), &[], "").status, 400);
        assert_eq!(site.post("jobs", &format!("{query}&scope=all&action=revive")).status, 400);
    }
    let page = site.page("dead");
    let token = &page.split("type=blocking&amp;group=").nth(1).unwrap()[..16];
    assert_mentions(site.page(&format!("jobs?group={token}")), &[">1 job<"]);
}

fn an_operator_steers_a_workflow_in_a_nested_dashboard(db: &Db) {
    let engine =
        db.builder("a", &[QUICK_POLLS[0], QUICK_POLLS[1], PORT, TASK]).handler(ordering()).open().unwrap();
    let dashboard = Dashboard::new(engine.client().clone(), Access::unchecked());
    let dashboard = dashboard.redact_others(|_, text| text.replace("lamp", "****")).into_router();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/admin/jobs", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(listener, axum::Router::new().nest_service("/admin/jobs", dashboard)).into_future(),
    );

    let id = db.enqueue(NewJob::new(Order("lamp".into())).tenant("acme").keep_result());
    await_payment(db, id);
    let (browser, page) = (Browser::start(db), format!("job?id={id}"));
    let pay = |amount: &str| {
        browser.open(&format!("{url}/{page}"));
        browser.await_text("the signal \"paid\"");
        browser.click("#signal");
        browser.fill("[name=name]", "paid");
        browser.fill("[name=payload]", amount);
        browser.click("button[value=signal]");
    };
    pay("\"\"");
    db.await_dead(id);
    for width in [800, 1400] {
        assert_fits(&browser, &url, &[&PAGES[..], &[&page]].concat(), width);
    }
    browser.click("a[rel=next]");
    browser.await_text("reserve (2)");
    browser.back();
    browser.click("[name=step][value=paid] ~ button");
    browser.await_text("Restart the workflow");
    browser.click("[name=confirmed]");
    wait_until("the restart", || db.state(id) != Some(JobState::Dead));
    await_payment(db, id);
    pay("\"9\"");
    browser.await_text("**** for 9");
}
