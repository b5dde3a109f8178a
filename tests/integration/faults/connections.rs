//! URLs, TLS and the limit on connections.

use std::net::TcpListener;
use std::time::Instant;

use diesel::r2d2::{ConnectionManager, Pool};
use fusee::{Client, Error, Progress};

use super::outages::end_sessions;
use crate::support::connection::{AnyConnection, with_connection_type};
use crate::support::process::fusee;
use crate::support::proxy::Proxy;
use crate::support::script::*;
use crate::support::server::{Server, pgbouncer};
use crate::support::*;

crate::tests! {
    servers: [
        tls_is_used_and_verified_where_the_url_asks_for_it,
        nothing_is_sent_to_a_server_without_tls_where_the_url_asks_for_it,
        an_awkward_password_signs_in_and_is_never_shown,
        localhost_with_a_port_means_that_port,
        stalled_calls_are_cancelled_and_stay_within_the_limit,
        an_enqueue_whose_answer_is_lost_names_its_jobs,
    ],
    mysql_like: [either_scheme_works_with_either_server],
    postgres: [silent_hosts_are_passed_over_and_not_waited_for_again, other_tools_parameters_take_effect],
}

const ASK_FOR_TLS: [&str; 7] = [
    "ssl-mode=REQUIRED",
    "sslMode=VERIFY_IDENTITY",
    "sslmode=require",
    "ssl_mode=verify_ca",
    "useSSL=true",
    "ssl=true",
    "requireSSL=true",
];

fn connect(db: &Db, url: &str) -> fusee::Result<Client> {
    db.client();
    Client::connect(&db.settings(&[(URL, url)]))
}

fn is_encrypted(db: &Db, client: &Client) -> bool {
    let sql = match db.flavor {
        Flavor::Postgres => "SELECT count(*) AS n FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND ssl",
        Flavor::Mysql => {
            "SELECT COUNT(*) AS n FROM performance_schema.session_status WHERE variable_name = 'Ssl_cipher' AND variable_value <> ''"
        }
        _ => {
            "SELECT COUNT(*) AS n FROM information_schema.session_status WHERE variable_name = 'Ssl_cipher' AND variable_value <> ''"
        }
    };
    let numbers = with_connection_type!(db.url, C => client.transaction(|own: &mut C| Ok::<_, Error>(own.numbers(sql))));
    numbers.unwrap() == [1]
}

fn tls_is_used_and_verified_where_the_url_asks_for_it(db: &Db) {
    let db = &Db::on(db.flavor, Some(Server::with_tls(db.flavor)));
    let [right, wrong, missing] =
        ["right.pem", "wrong.pem", "missing.pem"].map(|name| db.server().file(name));
    for mode in ASK_FOR_TLS.into_iter().chain([""]) {
        let url = |authority: &str| format!("{}?ssl_ca={authority}&{mode}", db.url);
        assert!(is_encrypted(db, &connect(db, &url(&right)).unwrap()), "{mode}");
        for authority in [&wrong, &missing] {
            assert!(matches!(connect(db, &url(authority)), Err(Error::Connect { .. })), "{mode} {authority}");
        }
    }
    let other_name = db.url.replace("127.0.0.1", "localhost");
    let error = connect(db, &format!("{other_name}?sslmode=verify-full&sslrootcert={right}")).unwrap_err();
    assert!(matches!(error, Error::Connect { .. }), "{error}");
    assert!(!is_encrypted(db, &connect(db, &format!("{}?useSSL=false", db.url)).unwrap()));

    let _engine = db.engine(&[(URL, &format!("{}?sslmode=verify-full&sslrootcert={right}", db.url))]);
    db.enqueue_many(one_of_each(&[]));
    db.await_jobs_left(0);
}

fn nothing_is_sent_to_a_server_without_tls_where_the_url_asks_for_it(db: &Db) {
    let proxy = Proxy::to(db);
    proxy.fall_silent_after("shy_user");
    for query in ASK_FOR_TLS.into_iter().chain(["ssl_ca=/dev/null", "sslcert=/dev/null"]) {
        let error = connect(db, &format!("{}?user=shy_user&{query}", proxy.url)).unwrap_err();
        assert_mentions(error, &["cannot connect", "SSL"]);
        assert!(!proxy.has_fallen_silent(), "with {query}, the user's name went out in plain text");
    }
}

fn an_awkward_password_signs_in_and_is_never_shown(db: &Db) {
    const PASSWORD: &str = "QQ%sure?ZZ@ZZ/'q";
    db.client();
    let (user, port) = (format!("{}user", db.prefix), db.server().port);
    let literal = PASSWORD.replace('\'', "''");
    db.server().admin().run(&match db.flavor {
        Flavor::Postgres => format!("CREATE USER {user} PASSWORD '{literal}' IN ROLE app"),
        _ => format!(
            "CREATE USER {user}@'127.0.0.1' IDENTIFIED BY '{literal}'; GRANT ALL ON app.* TO {user}@'127.0.0.1'"
        ),
    });
    let scheme = db.flavor.name();
    for (port, is_right) in [(port, true), (1, false)] {
        for url in [
            format!("{scheme}://{user}:{PASSWORD}@127.0.0.1:{port}/app"),
            format!("{scheme}://127.0.0.1:{port}/app?user={user}&password={PASSWORD}"),
        ] {
            for (command, succeeds) in [("config", true), ("status", is_right)] {
                let output = fusee(db, &[(URL, &url)]).arg(command).output().unwrap();
                let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
                assert_eq!(output.status.success(), succeeds, "{said}");
                assert!(!["QQ", "sure", "ZZ"].iter().any(|part| said.contains(part)), "{said}");
            }
        }
    }
}

fn localhost_with_a_port_means_that_port(db: &Db) {
    db.enqueue(Blank);
    let client = connect(db, &db.url.replace("127.0.0.1", "localhost")).unwrap();
    assert_eq!(client.status().unwrap().jobs.ready, 1);
}

fn either_scheme_works_with_either_server(db: &Db) {
    let other = if db.flavor == Flavor::Mysql { "mariadb" } else { "mysql" };
    let url = db.url.replacen(db.flavor.name(), other, 1);
    db.enqueue_many(one_of_each(&[fail(1)]));
    let handlers = Stage { url: url.clone(), ..db.stage("a") }.handlers();
    let builder = fusee::Engine::builder(&db.settings(&[(URL, &url), (RETRY, "R2/PT0S")]));
    let _engine = handlers.into_iter().fold(builder, fusee::EngineBuilder::handler).open().unwrap();
    db.await_jobs_left(0);
}

fn silent_hosts_are_passed_over_and_not_waited_for_again(db: &Db) {
    let silent = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let hosts: String = silent.iter().map(|host| format!("{},", host.local_addr().unwrap())).collect();
    let engine = db.engine(&[(URL, &db.url.replace('@', &format!("@{hosts}")))]);
    let opened = Instant::now();
    engine.client().enqueue_many(many(transactional, 0..10, &[Step::Gate])).unwrap();
    db.journal.await_starts(10);
    db.journal.open_gate();
    db.await_jobs_left(0);
    for host in silent {
        host.set_nonblocking(true).unwrap();
        // After the first connection, only the watch for failovers tries a host, and waits 5 s each time.
        assert!(host.incoming().map_while(Result::ok).count() as u64 <= 3 + opened.elapsed().as_secs() / 5);
    }
}

fn other_tools_parameters_take_effect(db: &Db) {
    db.sql("CREATE SCHEMA {}schema");
    let url = db.expand(&format!("{}?currentSchema={{}}schema&ApplicationName={{}}&pgbouncer=true", db.url));
    let engine = db.engine(&[(URL, &url)]);
    engine.client().enqueue(fusee::NewJob::from_json("unhandled", "{}")).unwrap();
    assert_eq!(db.numbers("SELECT count(*) AS n FROM {}schema.{}jobs"), [1]);
    let sessions = "SELECT count(*) AS n FROM pg_stat_activity WHERE application_name = '{}'";
    assert_ne!(db.numbers(sessions), [0]);
    assert_eq!(db.numbers(&format!("{sessions} AND query LIKE 'LISTEN%'")), [0]);
}

/// The ids of the engine's sessions, and of those among them that wait for a lock.
fn sessions(db: &Db, admin: &mut dyn AnyConnection) -> [Vec<i64>; 2] {
    let (all, waiting) = match db.flavor {
        Flavor::Postgres => (
            "SELECT pid::bigint AS n FROM pg_stat_activity WHERE usename = 'limited'",
            "AND wait_event_type = 'Lock'",
        ),
        Flavor::Mysql => (
            "SELECT CAST(id AS SIGNED) AS n FROM performance_schema.processlist WHERE user = 'limited'",
            "AND state LIKE '%lock%'",
        ),
        _ => (
            "SELECT CAST(id AS SIGNED) AS n FROM information_schema.processlist WHERE user = 'limited'",
            "AND state LIKE '%lock%'",
        ),
    };
    [admin.numbers(all), admin.numbers(&format!("{all} {waiting}"))]
}

fn stalled_calls_are_cancelled_and_stay_within_the_limit(db: &Db) {
    let db = &db.on_own_server();
    let mut admin = db.server().admin();
    admin.run(match db.flavor {
        Flavor::Postgres => "CREATE USER limited IN ROLE app",
        _ => "CREATE USER limited@'127.0.0.1'; GRANT ALL ON app.* TO limited@'127.0.0.1'",
    });
    let direct = db.url.replace("app@", "limited@");
    let pooler = db.flavor.postgres().then(|| pgbouncer(db.server(), "limited", 20));
    let pooled = pooler.as_ref().map(|(_, port)| (db.server().url_at(*port), false));
    for (url, has_own_pool) in [(direct.clone(), false), (direct, true)].into_iter().chain(pooled) {
        wait_until("the last engine's sessions to end", || sessions(db, &mut *admin)[0].is_empty());
        let limits = [("fusee.dataSource.maxConnections", "6"), ("fusee.dataSource.timeout", "PT1S")];
        let mut builder =
            db.builder("a", &[&limits[..], &[(URL, &url), (WAIT, "50"), (TIMER_WAIT, "50")]].concat());
        if has_own_pool {
            let url = url.as_str();
            builder = with_connection_type!(url, C => {
                builder.pool(Pool::builder().max_size(30).min_idle(Some(0)).build(ConnectionManager::<C>::new(url)).unwrap())
            });
        }
        let engine = builder.open().unwrap();
        let mut outsider = db.connect();
        outsider.run(&db.expand(if db.flavor.postgres() {
            "BEGIN; LOCK TABLE {}jobs"
        } else {
            "LOCK TABLES {}jobs WRITE"
        }));
        std::thread::scope(|scope| {
            let enqueue = || {
                (0..3).for_each(|_| assert!(engine.client().enqueue(blocking(0, &[]).unique("k")).is_err()))
            };
            let callers = [(); 6].map(|()| scope.spawn(enqueue));
            let mut stalled = std::collections::BTreeSet::new();
            let (mut looks, mut looks_over) = (0, 0);
            // Sessions that stall come and go, which they could not if any were left behind on the server.
            wait_until("three rounds of cancelled calls", || {
                let [all, waiting] = sessions(db, &mut *admin);
                stalled.extend(waiting.clone());
                // An application's pool and a pooler keep idle connections as they see fit.
                let is_pooled = has_own_pool || !url.contains("limited");
                looks += 1;
                looks_over += usize::from(if is_pooled { waiting.len() } else { all.len() } > 6);
                stalled.len() > 15 && callers.iter().all(|caller| caller.is_finished())
            });
            // A server lists a closed session until it gets round to ending it. A real excess shows in most looks.
            assert!(looks_over * 4 < looks, "over 6 connections to {url} in {looks_over} of {looks} looks");
        });
        assert_eq!(engine.health().acquisition, Progress::Failing);
        drop(outsider);
        db.enqueue(Blank);
        db.await_jobs_left(0);
        wait_until("health to recover", || engine.health().is_ok());
    }
}

fn an_enqueue_whose_answer_is_lost_names_its_jobs(db: &Db) {
    let db = &db.on_own_server();
    let proxy = Proxy::to(db);
    db.client();
    let client =
        Client::connect(&db.settings(&[(URL, &proxy.url), ("fusee.dataSource.timeout", "PT2S")])).unwrap();
    proxy.fall_silent_after("faraway");
    let Err(Error::OutcomeUnknown { ids, .. }) =
        client.enqueue_many([0, 1].map(|n| blocking(n, &[]).queue("faraway")))
    else {
        panic!("the outcome is unknown")
    };
    assert_eq!(Vec::from_iter(ids.iter().map(|&id| db.job(id).queue.to_string())), ["faraway"; 2]);

    // A connection that breaks leaves the same doubt. It is in use again too soon for the pool to test it.
    let error = wait_for("an enqueue on a broken connection", || {
        let (began, _) = (Instant::now(), client.now().unwrap());
        end_sessions(db);
        client.enqueue(Blank).err().filter(|_| began.elapsed().as_secs() < 1)
    });
    assert!(matches!(&error, Error::OutcomeUnknown { ids, .. } if ids.len() == 1), "{error:?}");
}
