//! One conformance suite, run on every database, with real servers and processes.
//!
//! `scripts/test` gets the servers and runs it. Each test is named `database::file::test`, so any part filters.

mod api;
mod audit;
mod batches;
mod cli;
mod control;
mod dashboard;
#[cfg(all(feature = "sqlx", feature = "tokio-postgres", feature = "diesel-async", feature = "mysql"))]
mod drivers;
mod embedding;
mod faults;
mod import;
mod jobs;
mod lanes;
mod management;
mod operating;
mod ports;
mod released;
mod replication;
mod runtimes;
mod selection;
mod settings;
mod sharing;
mod stopping;
mod support;
mod tasks;
mod tenants;
mod test_kit;
mod timers;
#[cfg(feature = "tracing")]
mod traces;
mod workflows;

use libtest_mimic::{Arguments, Trial};

use self::support::{Db, Flavor, process};

/// A test, and the databases on which its subject can happen.
pub struct Test {
    name: &'static str,
    applies_to: fn(Flavor) -> bool,
    run: fn(&Db),
}

/// Lists a file's tests, under the databases that they run on.
#[macro_export]
macro_rules! tests {
    ($($applies_to:ident: [$($test:ident),* $(,)?]),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$($($crate::Test {
            name: concat!(module_path!(), "::", stringify!($test)),
            applies_to: $crate::support::Flavor::$applies_to,
            run: $test,
        }),*),*];
    };
}

fn main() {
    process::serve_if_instance();
    #[cfg(feature = "tracing")]
    traces::serve_if_traced();
    let tests = [
        audit::TESTS,
        jobs::TESTS,
        batches::TESTS,
        sharing::TESTS,
        embedding::TESTS,
        settings::TESTS,
        cli::TESTS,
        import::TESTS,
        stopping::TESTS,
        runtimes::TESTS,
        timers::TESTS,
        tasks::TESTS,
        tasks::changes::TESTS,
        tasks::waiting::TESTS,
        replication::TESTS,
        control::TESTS,
        management::TESTS,
        ports::TESTS,
        lanes::TESTS,
        tenants::turns::TESTS,
        tenants::limits::TESTS,
        released::TESTS,
        operating::TESTS,
        dashboard::TESTS,
        dashboard::actions::TESTS,
        dashboard::pages::TESTS,
        test_kit::TESTS,
        api::workers::TESTS,
        api::rules::TESTS,
        api::clients::TESTS,
        api::producers::TESTS,
        #[cfg(all(
            feature = "sqlx",
            feature = "tokio-postgres",
            feature = "diesel-async",
            feature = "mysql"
        ))]
        drivers::calls::TESTS,
        #[cfg(all(
            feature = "sqlx",
            feature = "tokio-postgres",
            feature = "diesel-async",
            feature = "mysql"
        ))]
        drivers::completing::TESTS,
        #[cfg(feature = "tracing")]
        traces::TESTS,
    ]
    .into_iter()
    .chain(faults::TESTS)
    .chain(workflows::TESTS)
    .flatten();
    let arguments = Arguments::from_args();
    let is_quick = support::size(arguments.filter.is_none(), false);
    let trials = tests.flat_map(|test| {
        let flavors = Vec::from_iter(Flavor::in_this_run().into_iter().filter(|&it| (test.applies_to)(it)));
        flavors.clone().into_iter().map(move |flavor| {
            let trial = Trial::test(test.name.replacen("integration", flavor.name(), 1), move || {
                (test.run)(&Db::new(flavor));
                Ok(())
            });
            trial.with_ignored_flag(is_quick && !selection::is_in_quick_run(test, flavor, &flavors))
        })
    });
    if !cfg!(all(
        feature = "sqlx",
        feature = "tokio-postgres",
        feature = "diesel-async",
        feature = "mysql",
        feature = "tracing"
    )) {
        eprintln!(
            "note: the databases, drivers and traces whose features are off are left out; scripts/test runs them all"
        );
    }
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
