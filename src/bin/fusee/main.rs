//! The `fusee` command. Each subcommand is a thin call of the library's public API.

// `println!` and `eprintln!` panic when the stream is full or broken, so output goes through `output` instead.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod connection;
mod enqueue;
mod help;
mod import;
mod inspect;
mod interrupt;
mod jobs;
mod json_lines;
mod load_test;
mod output;
mod ports;
mod prometheus;
mod run;
mod serve;
mod tenants;
mod timers;
mod workflows;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use fusee::Settings;
use serde::{Deserialize, Serialize};

use self::output::Output;

/// Runs async jobs and timers from your own database.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(flatten)]
    sources: Sources,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

/// Where the settings come from, besides the environment.
#[derive(Args, Clone, Serialize, Deserialize)]
struct Sources {
    /// The settings file [default: system.properties, if there is one]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Override one setting
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Settings whose keys start with any of these prefixes are left out.
    #[arg(skip)]
    ignore: Vec<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run an instance, with the programs named in the settings as its handlers
    Run(run::Options),
    /// Serve the dashboard, the HTTP API, /metrics and /health, by default on 127.0.0.1:8080
    Serve(serve::Options),
    /// Store a job and print its id
    Enqueue(enqueue::Options),
    /// Send a signal to a workflow
    Signal(workflows::SignalOptions),
    /// Count the jobs by state, queue and tenant, and list the running instances
    Status,
    /// Show the settings in force and where each came from
    Config,
    /// Create or upgrade the tables
    Migrate {
        /// Print the SQL and change nothing
        #[arg(long)]
        print: bool,
        /// Print the SQL that upgrades tables from this schema version
        #[arg(long, requires = "print", value_name = "VERSION")]
        from: Option<usize>,
    },
    /// Find jobs and act on them
    Jobs {
        #[command(subcommand)]
        command: Option<jobs::Command>,
    },
    /// List, stop and start listener ports
    Ports {
        #[command(subcommand)]
        command: Option<ports::PortsCommand>,
    },
    /// List tenants, give them weights and limits, and stop them
    Tenants {
        #[command(subcommand)]
        command: Option<tenants::Command>,
    },
    /// Enqueue a message for each subscription of a topic
    Publish(ports::Message),
    /// List and end subscriptions
    Subscriptions {
        #[command(subcommand)]
        command: Option<ports::SubscriptionsCommand>,
    },
    /// Suggest pool and port sizes, and check the settings against the server's limits
    Tune(ports::Cluster),
    /// Work with schedule expressions
    #[command(subcommand)]
    Schedule(timers::ScheduleCommand),
    /// List and change scheduled tasks
    Tasks {
        #[command(subcommand)]
        command: Option<timers::TasksCommand>,
    },
    /// Find and cancel persistent timers
    Timers {
        #[command(subcommand)]
        command: Option<timers::TimersCommand>,
    },
    /// Measure a workload on scratch tables, and account for every job
    LoadTest(load_test::Options),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// One process of a load test
    #[command(hide = true)]
    LoadTestInstance,
}

/// A mistake in what the user gave, which exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadInput(String);

impl Sources {
    fn load(&self) -> anyhow::Result<Settings> {
        let mut builder =
            self.ignore.iter().fold(Settings::builder(), |builder, prefix| builder.ignore(prefix));
        if let Some(file) = &self.config {
            builder = builder.file(file);
        }
        for pair in &self.set {
            // The error does not quote the argument, because it may contain a password.
            let (key, value) = pair.split_once('=').ok_or(BadInput("--set takes KEY=VALUE".to_owned()))?;
            builder = builder.set(key, value);
        }
        Ok(builder.build()?)
    }
}

fn main() -> ExitCode {
    let result = match help::with_examples(Cli::command()).try_get_matches() {
        Ok(matches) => start(Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())),
        Err(usage) if usage.use_stderr() => usage.exit(),
        // Print the help or the version here, because clap's own exit would hide a failure to write it.
        Err(help) => output::written(help.print()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // If standard error cannot be written, the exit status is all that is left to report with.
            let _ = writeln!(io::stderr(), "error: {}", output::printable(&format!("{error:#}")));
            let is_refusal =
                matches!(error.downcast_ref(), Some(fusee::Error::Settings(_) | fusee::Error::Invalid(_)));
            ExitCode::from(if is_refusal || error.is::<BadInput>() { 2 } else { 1 })
        }
    }
}

fn start(mut cli: Cli) -> anyhow::Result<()> {
    cli.sources.set = every_set();
    let default_level = if matches!(cli.command, Command::LoadTestInstance) { "error" } else { "info" };
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or(default_level))
        .format_target(false)
        .init();
    execute(cli)
}

/// Collects the values of every `--set`. If a global option appears both before and after the subcommand, clap keeps
/// only the values after it.
fn every_set() -> Vec<String> {
    let mut arguments = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let mut pairs = Vec::new();
    while let Some(argument) = arguments.next().filter(|argument| argument != "--") {
        match argument.strip_prefix("--set=") {
            Some(pair) => pairs.push(pair.to_owned()),
            None if argument == "--set" => pairs.extend(arguments.next()),
            None => {}
        }
    }
    pairs
}

fn execute(Cli { sources, json, command }: Cli) -> anyhow::Result<()> {
    let output = Output { json };
    match command {
        Command::Run(options) => run::run(&sources.load()?, &options),
        Command::Enqueue(options) => enqueue::enqueue(&sources.load()?, &options, output),
        Command::Signal(options) => workflows::signal(&sources.load()?, options, output),
        Command::Serve(options) => serve::serve(&sources.load()?, &options),
        Command::Completions { shell } => help::completions(Cli::command(), shell),
        Command::Status => inspect::status(&sources.load()?, output),
        Command::Config => inspect::config(&sources.load()?, output),
        Command::Migrate { print: true, from } => {
            run::print_migration(&sources.load()?, from.unwrap_or(0), output)
        }
        Command::Migrate { .. } => run::migrate(&sources.load()?, output),
        Command::Jobs { command } => jobs::jobs(&sources.load()?, command, output),
        Command::Ports { command } => ports::ports(&sources.load()?, command, output),
        Command::Tenants { command } => tenants::tenants(&sources.load()?, command, output),
        Command::Publish(message) => ports::publish(&sources.load()?, message, output),
        Command::Subscriptions { command } => ports::subscriptions(&sources.load()?, command, output),
        Command::Tune(cluster) => ports::tune(&sources.load()?, &cluster, output),
        Command::Schedule(command) => {
            sources.config.iter().try_for_each(|_| sources.load().map(drop))?;
            timers::schedule(command, output)
        }
        Command::Tasks { command } => timers::tasks(&sources.load()?, command, output),
        Command::Timers { command } => timers::timers(&sources.load()?, command, output),
        Command::LoadTest(options) => load_test::run(&sources, &options, output),
        Command::LoadTestInstance => load_test::run_instance(),
    }
}
