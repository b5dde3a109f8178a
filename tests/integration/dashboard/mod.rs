//! The dashboard, `/metrics` and `/health`, over HTTP and in a browser.

pub mod actions;
pub mod pages;

use std::time::Duration;

use axum::body::Body;
use fusee::{Access, Dashboard, JobState, NewJob, Permission, Schedule};
use tower::ServiceExt;

use crate::cli::exits_with;
use crate::support::process::{Process, fusee};
use crate::support::script::*;
use crate::support::web::{Browser, ENTER, Site, TAB};
use crate::support::*;

crate::tests! {
    all: [
        every_page_shows_stored_text_as_text,
        bulk_actions_count_and_ask_first,
        timers_and_ports_are_steered,
        metrics_count_the_runs,
        an_operator_revives_a_dead_letter_and_changes_a_schedule_in_a_browser,
    ],
    sqlite: [
        strangers_are_refused,
        a_nested_router_asks_the_application_and_redacts,
        the_example_service_runs_its_jobs_and_shuts_down_cleanly,
    ],
    servers: [health_follows_the_database],
}

const HOUR: Duration = Duration::from_secs(3600);
const PAGES: [&str; 8] = ["overview", "jobs", "dead", "tasks", "timers", "ports", "tenants", "instances"];
const MARKUP: &str = "<img src=x onerror=\"document.title='hacked'\">";
const PORT: Setting<'_> = ("fusee.listenerPort.mail.destination", "mail");
const TASK: Setting<'_> = ("fusee.task.nightly.schedule", "0 0 3 1 1 ?");

fn dead_letters(db: &Db, errors: &[&str]) -> Vec<fusee::JobId> {
    let _engine = db.engine(&[(RETRY, "R1/PT1S")]);
    let ids = db.enqueue_many(errors.iter().map(|&error| blocking(0, &[Step::Fail(1, error.to_owned())])));
    ids.into_iter().map(|id| db.await_dead(id).id).collect()
}

fn every_page_shows_stored_text_as_text(db: &Db) {
    let dead = dead_letters(db, &[MARKUP])[0];
    let payload = serde_json::json!({ "text": MARKUP }).to_string();
    let job = NewJob::from_json(MARKUP, &payload)
        .tenant(MARKUP)
        .queue(MARKUP)
        .business_key(MARKUP)
        .metadata(MARKUP, MARKUP);
    let ready = db.enqueue(job);
    db.client().timers().create(fusee::NewTimer::from_json(MARKUP, payload, Schedule::after(HOUR))).unwrap();
    let (task, port) = (format!("fusee.task.{}.schedule", "<img src>"), (PORT.0, MARKUP));
    let site = Site::start(db, &["run"], &[(&task, TASK.1), port, ("fusee.instanceName", MARKUP)]);
    let jobs = [dead, ready].map(|id| format!("job?id={id}"));
    for page in PAGES.into_iter().chain(jobs.iter().map(String::as_str)).chain(["jobs?type=%3Cimg%20src%3E"])
    {
        let html = site.page(page);
        assert!(html.contains("&#60;img src") && html.matches("<img src").count() == 1, "{page}: {html}");
    }
    assert_mentions(site.page(&jobs[1]), &["No live instance has a handler"]);
    for (path, status) in
        [("jobs?state=%3Cb%3E", 400), ("jobs?after=x", 400), (&format!("job?id={}", uuid::Uuid::max()), 404)]
    {
        let reply = site.send("GET", path, &[], "");
        assert!(reply.status == status && !reply.text.contains("<b>"), "{path}: {}", reply.text);
    }
}

fn bulk_actions_count_and_ask_first(db: &Db) {
    let ids = dead_letters(db, &["order 1 is gone", "order 22 is gone", "HTTP 503"]);
    let site = Site::start(db, &["serve"], &[]);
    assert_mentions(site.page("dead"), &["order # is gone", "HTTP 503"]);
    let group = "scope=all&state=dead&type=blocking&cause=order+%23+is+gone&action=delete";
    assert_mentions(site.post("dead", group).text, &["Delete 2 jobs?", "order # is gone"]);
    assert_eq!(db.counts().dead, 3);
    assert_eq!(
        site.post("dead", &format!("{group}&confirmed=yes&ids={}+{}", ids[0], ids[1])).location,
        "dead?changed=2"
    );
    assert_eq!(
        site.post("jobs?state=dead", &format!("id={}&action=revive", ids[2])).location,
        "jobs?state=dead&changed=1"
    );
    let job = format!("job?id={}", ids[2]);
    assert_eq!(site.post(&job, "action=revive").status, 409);
    for (text, time) in [("T09:00", "09:00:00"), ("+21:00:05+UTC", "21:00:05"), ("", "00:00:00")] {
        site.post(&job, &format!("action=reschedule&at=2040-01-31{text}"));
        assert_eq!(db.job(ids[2]).due_at.to_rfc3339(), format!("2040-01-31T{time}+00:00"));
        assert_mentions(site.page(&job), &[&format!("value=\"2040-01-31 {time}\"")]);
    }
    assert_eq!(site.post(&job, "action=reschedule&at=2040-01-31+09:00+PM").status, 400);
    assert_eq!(db.counts().total(), 1);
}

fn timers_and_ports_are_steered(db: &Db) {
    let id = db.client().timers().create(timer("blocking", 0, &[], Schedule::after(HOUR))).unwrap();
    let site = Site::start(db, &["run"], &[PORT]);
    site.post("timers", &format!("id={id}&action=disable"));
    site.post("timers", &format!("id={id}&action=schedule&schedule=PT0.001S&zone=UTC"));
    assert_eq!(db.job(id).state, JobState::Suspended);
    assert_eq!(site.post("timers", &format!("id={id}&action=schedule&schedule=soon&zone=UTC")).status, 400);
    let past =
        site.post("timers", &format!("id={id}&action=schedule&schedule=2020-01-01T00:00:00Z&zone=UTC"));
    assert_mentions(past.text, &["no time left"]);
    assert_mentions(
        site.post("timers", &format!("id={id}&action=cancel")).text,
        &["Cancel the timer", &id.short()],
    );
    site.post("timers", &format!("id={id}&action=enable"));
    let _engine = db.engine(&[]);
    db.await_jobs_left(0);
    site.post("ports", "name=mail&action=stop");
    assert_mentions(site.page("ports"), &["badge stopped"]);
    assert_mentions(site.page("overview"), &["is stopped, and holds back the queue mail"]);
}

fn metrics_count_the_runs(db: &Db) {
    db.enqueue_many(["good", "good", "bad", "other"].map(|name| NewJob::from_json(name, "{}")));
    let programs =
        [("fusee.handler.good.command", "true"), ("fusee.handler.bad.command", "false"), (RETRY, "R1/PT1S")];
    let site = Site::start(db, &["run"], &programs);
    let lines = [
        r#"fusee_runs_total{type="good",outcome="finished"} 2"#,
        r#"fusee_runs_total{type="bad",outcome="dead"} 1"#,
        r#"fusee_run_duration_seconds_count{type="good"} 2"#,
        r#"fusee_jobs{queue="default",state="ready"} 1"#,
        r#"fusee_jobs{queue="default",state="dead"} 1"#,
        "fusee_pool_threads 10",
    ];
    wait_until("the metrics", || lines.iter().all(|line| site.page("metrics").lines().any(|it| it == *line)));
    wait_until("the activity", || {
        let periods = db.client().activity(HOUR, 2).unwrap();
        periods.iter().fold((0, 0), |sum, period| (sum.0 + period.finished, sum.1 + period.failed)) == (2, 1)
    });
}

fn health_follows_the_database(db: &Db) {
    let db = &db.on_own_server();
    let site = Site::start(db, &["run"], &[]);
    let await_health =
        |status| wait_until("the health", || site.send("GET", "health", &[], "").status == status);
    await_health(200);
    db.server().crash();
    await_health(503);
    assert_mentions(site.page("metrics"), &["fusee_database_up 0"]);
    db.server().start();
    await_health(200);
}

fn strangers_are_refused(db: &Db) {
    let refusal = exits_with(2, fusee(db, &[]).args(["serve", "--listen", "0.0.0.0:0"])).1;
    assert_mentions(refusal, &["loopback", "fusee.dashboard.password"]);
    let unset = [("fusee.dashboard.password", "${FUSEE_UNSET:}")];
    assert_mentions(exits_with(2, fusee(db, &unset).arg("serve")).1, &["password is empty"]);
    assert_mentions(
        exits_with(2, fusee(db, &[]).args(["serve", "--host", "ops.test"])).1,
        &["--host", "password"],
    );

    let id = db.enqueue(blocking(0, &[Step::Carry("secret".into())]));
    let (job, password) = (format!("job?id={id}"), [("fusee.dashboard.password", "sesame")]);
    let site = Site::start(db, &["serve", "--host", "ops.test"], &password);
    let (right, wrong) = (("authorization", "Basic OnNlc2FtZQ=="), ("authorization", "Basic OnNlc2Ft"));
    let from_elsewhere = ("sec-fetch-site", "cross-site");
    for (method, path, headers, status) in [
        ("GET", "health", &[("host", "pod.test")][..], 200),
        ("GET", "overview", &[], 401),
        ("GET", "metrics", &[wrong], 401),
        ("GET", "metrics", &[right], 200),
        ("GET", &job, &[right, ("host", "rebound.test")], 403),
        ("GET", &job, &[right, ("host", "OPS.test:81")], 200),
        ("GET", &job, &[right, from_elsewhere], 403),
        ("GET", &job, &[right, from_elsewhere, ("sec-fetch-mode", "navigate")], 200),
        ("POST", &job, &[right, from_elsewhere, ("sec-fetch-mode", "navigate")], 403),
        ("POST", &job, &[right, ("origin", "http://127.0.0.1:1")], 403),
        ("POST", &job, &[right, ("origin", "null")], 403),
        ("POST", &job, &[right, ("origin", &site.url)], 303),
    ] {
        let form = if method == "POST" { "action=suspend" } else { "" };
        assert_eq!(site.send(method, path, headers, form).status, status, "{method} {path} {headers:?}");
    }
    assert!(!site.process.log().contains("sesame"));

    let site = Site::start(db, &["serve", "--read-only", "--hide-payloads"], &[]);
    assert_eq!(site.post(&job, "action=resume").status, 403);
    assert!(["secret", "method=\"post\""].iter().all(|text| !site.page(&job).contains(text)));
    assert_eq!(db.job(id).state, JobState::Suspended);
}

fn a_nested_router_asks_the_application_and_redacts(db: &Db) {
    let id = db.enqueue(blocking(0, &[Step::Carry("secret".into())]));
    let access = Access::check(|request| match request.headers.contains_key("x-user") {
        true => Permission::ReadOnly,
        false => Permission::Denied,
    });
    let dashboard =
        Dashboard::new(db.client().clone(), access).redact(|_, payload| payload.replace("secret", "***"));
    let application = axum::Router::new().nest_service("/admin/jobs", dashboard.into_router());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let get = |path: &str, header| {
        let request = axum::http::Request::get(path)
            .header("host", "localhost")
            .header(header, "1")
            .body(Body::empty());
        runtime.block_on(application.clone().oneshot(request.unwrap())).unwrap()
    };
    assert_eq!(get("/admin/jobs/overview", "x-other").status(), 403);
    assert_eq!(get("/admin/jobs", "x-user").headers()["location"], "./jobs/overview");
    assert_eq!(get("/admin/jobs/", "x-user").headers()["location"], "overview");
    let page =
        axum::body::to_bytes(get(&format!("/admin/jobs/job?id={id}"), "x-user").into_body(), usize::MAX);
    let page = String::from_utf8(runtime.block_on(page).unwrap().into()).unwrap();
    assert!(page.contains("***") && page.contains("read-only") && !page.contains("secret"), "{page}");
}

fn the_example_service_runs_its_jobs_and_shuts_down_cleanly(db: &Db) {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_fusee")).with_file_name("examples/service");
    let mut process = Process::spawn(
        db,
        "service",
        std::process::Command::new(program).current_dir(db.folder()).env("PORT", "0"),
    );
    let mut site = Site { url: process.read_line().replace("Listening on ", ""), process };
    assert_eq!([0; 2].map(|_| site.post("sign-ups", "ada@example.com").status), [201, 422]);
    assert_eq!(site.process.read_line(), "Welcome, ada@example.com");
    assert_mentions(site.page("admin/jobs/jobs?key=ada@example.com"), &["end-trial", "scheduled"]);
    site.process.signal(rustix::process::Signal::TERM);
    assert_eq!(site.process.read_line(), "Shut down cleanly");
    assert!(site.process.await_exit().success());
}

fn an_operator_revives_a_dead_letter_and_changes_a_schedule_in_a_browser(db: &Db) {
    let script = "sh -c 'test -e mended || { cat >&2; exit 1; }; touch ran-$FUSEE_JOB_ID'";
    let programs =
        [("fusee.handler.pay.command", script), ("fusee.task.nightly.type", "pay"), (RETRY, "R1/PT1S")];
    let site = Site::start(db, &["run"], &[&programs[..], &[TASK, PORT]].concat());
    let browser = Browser::start(db);
    browser.open(&site.url);
    browser.click("nav a[href=dead]");
    browser.await_text("There are none");

    // The page learns of it by itself.
    let id =
        db.enqueue(NewJob::from_json("pay", serde_json::to_string(MARKUP).unwrap()).business_key("4711"));
    browser.await_text("<img src=x");
    assert_eq!(browser.value("document.title"), "Dead letters · fusee");
    std::fs::write(db.folder().join("mended"), "").unwrap();

    // With the keyboard alone.
    browser.press(&format!("/4711{ENTER}"));
    browser.await_text("Ticked jobs");
    browser.tab_to("td a");
    browser.press(ENTER);
    browser.await_text("It is a dead letter");
    browser.tab_to("#revive");
    browser.press(ENTER);
    wait_until("the revived job", || db.folder().join(format!("ran-{id}")).exists());
    browser.await_text("1 changed");

    browser.narrow_to(360);
    browser.click("nav a[href=tasks]");
    browser.click("td summary");
    // Tabbing into a field selects its text.
    browser.press(&format!("{TAB}* * * * * ?{ENTER}"));
    browser.await_text("overridden");
    let task = || db.client().tasks().get("nightly").unwrap().unwrap();
    assert_eq!(task().timer.schedule.to_string(), "* * * * * ?");
    wait_until("a firing on the new schedule", || task().last_run.is_some());

    db.enqueue(NewJob::from_json("x".repeat(200), "{}").queue("y".repeat(200)));
    assert_fits(&browser, &site.url, &PAGES, 360);
}

#[track_caller]
fn assert_fits(browser: &Browser, url: &str, pages: &[&str], width: u32) {
    browser.narrow_to(width);
    for page in pages {
        browser.open(&format!("{url}/{page}"));
        let fits = browser.value("document.documentElement.scrollWidth <= innerWidth");
        assert_eq!(fits, true, "{page} is wider than {width} px");
    }
}
