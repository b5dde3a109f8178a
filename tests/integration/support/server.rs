//! Throw-away database servers on loopback. The library's model test includes this file too.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::{self, AnyConnection};

/// Names a MySQL installation to test as well.
const MYSQL_HOME: &str = "FUSEE_TEST_MYSQL_HOME";
/// The ports of a Galera cluster's nodes, which then stand in for MariaDB's shared server.
const GALERA_PORTS: &str = "FUSEE_TEST_GALERA_PORTS";
/// Servers refuse to run as root.
const NOBODY: u32 = 65534;
/// It has a daylight-saving gap, so a time that passed through the server's zone would show.
const SERVER_ZONE: &str = "America/New_York";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    Sqlite,
    Postgres,
    Mariadb,
    Mysql,
}

impl Flavor {
    pub fn in_this_run() -> Vec<Self> {
        let has_mysql = cfg!(feature = "mysql") && std::env::var_os(MYSQL_HOME).is_some();
        let features =
            [cfg!(feature = "sqlite"), cfg!(feature = "postgres"), cfg!(feature = "mysql"), has_mysql];
        [Self::Sqlite, Self::Postgres, Self::Mariadb, Self::Mysql]
            .into_iter()
            .zip(features)
            .filter_map(|(it, on)| on.then_some(it))
            .collect()
    }

    pub fn name(self) -> &'static str {
        ["sqlite", "postgres", "mariadb", "mysql"][self as usize]
    }

    pub fn all(self) -> bool {
        true
    }

    pub fn sqlite(self) -> bool {
        self == Self::Sqlite
    }

    pub fn postgres(self) -> bool {
        self == Self::Postgres
    }

    pub fn mariadb(self) -> bool {
        self == Self::Mariadb
    }

    pub fn mysql_like(self) -> bool {
        matches!(self, Self::Mariadb | Self::Mysql)
    }

    pub fn servers(self) -> bool {
        !self.sqlite()
    }
}

pub struct Server {
    flavor: Flavor,
    pub port: u16,
    daemon: Daemon,
    /// Further arguments for the server.
    options: Vec<String>,
    /// The ports of all nodes, if it is one of a Galera cluster.
    pub nodes: Vec<u16>,
}

impl Server {
    /// The server for all tests that do it no harm. It has the options that break careless SQL, so the whole suite
    /// shows that they are harmless. The tests with a server of their own cover the defaults.
    pub fn shared(flavor: Flavor) -> Arc<Self> {
        static SERVERS: [OnceLock<Arc<Server>>; 4] = [const { OnceLock::new() }; 4];
        let strict = || {
            let server = Self::create(flavor);
            let own = match flavor {
                Flavor::Mariadb => "innodb_snapshot_isolation = ON, GLOBAL innodb_force_primary_key = ON",
                Flavor::Mysql => "sql_require_primary_key = ON",
                _ => {
                    server.admin().run("DROP DATABASE app");
                    server
                        .admin()
                        .run("CREATE DATABASE app OWNER app ENCODING 'SQL_ASCII' TEMPLATE template0");
                    return server;
                }
            };
            server.admin().run(&format!(
                "SET GLOBAL sql_safe_updates = ON, GLOBAL lc_messages = 'de_DE', GLOBAL {own}"
            ));
            server
        };
        SERVERS[flavor as usize].get_or_init(|| Self::galera(flavor).unwrap_or_else(strict)).clone()
    }

    /// The first node of the cluster that `scripts/test --galera` has started. The tests' own connections wait for it to
    /// catch up. The other nodes keep the default, so that the engine has to see to that itself.
    fn galera(flavor: Flavor) -> Option<Arc<Self>> {
        let ports = std::env::var(GALERA_PORTS).ok().filter(|_| flavor.mariadb())?;
        let nodes: Vec<u16> = ports.split_whitespace().map(|port| port.parse().unwrap()).collect();
        let mut server = Self { nodes: nodes.clone(), ..Self::new(flavor, Daemon::new()) };
        for port in nodes.into_iter().rev() {
            server.port = port;
            server.admin().run(
                "SET GLOBAL innodb_flush_log_at_trx_commit = 0, GLOBAL log_bin_trust_function_creators = ON",
            );
        }
        server.admin().run("SET GLOBAL wsrep_sync_wait = 7");
        Some(server.into())
    }

    fn new(flavor: Flavor, daemon: Daemon) -> Self {
        Self { flavor, port: free_port(), daemon, options: Vec::new(), nodes: Vec::new() }
    }

    pub fn create(flavor: Flavor) -> Arc<Self> {
        let no_tls = match flavor {
            Flavor::Mysql => "--tls-version=",
            Flavor::Mariadb => "--skip-ssl",
            _ => "--ssl=off",
        };
        Self::with_options(flavor, |_| vec![no_tls.to_owned()])
    }

    /// A server that offers TLS, with a certificate for 127.0.0.1 from the authority in its file `right.pem`. The
    /// authority in `wrong.pem` has signed nothing.
    pub fn with_tls(flavor: Flavor) -> Arc<Self> {
        Self::with_options(flavor, |daemon| {
            let signed = "-CA right.pem -CAkey right.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
            for (name, more) in [("right", ""), ("wrong", ""), ("server", signed)] {
                let arguments = format!(
                    "req -x509 -newkey rsa:2048 -noenc -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
                );
                daemon.run(
                    &mut daemon.command(&find("openssl"), &Vec::from_iter(arguments.split_whitespace())),
                );
            }
            let file =
                |option: &str, name: &str| format!("--{option}={}", daemon.folder.join(name).display());
            match flavor {
                Flavor::Postgres => {
                    vec![
                        "--ssl=on".to_owned(),
                        file("ssl-cert-file", "server.pem"),
                        file("ssl-key-file", "server.key"),
                    ]
                }
                _ => vec![file("ssl-cert", "server.pem"), file("ssl-key", "server.key")],
            }
        })
    }

    /// The path of a file in the server's folder.
    pub fn file(&self, name: &str) -> String {
        self.daemon.folder.join(name).display().to_string()
    }

    fn with_options(flavor: Flavor, options: impl FnOnce(&Daemon) -> Vec<String>) -> Arc<Self> {
        static TEMPLATES: [OnceLock<Server>; 4] = [const { OnceLock::new() }; 4];
        let daemon = Daemon::new();
        let server = Self { options: options(&daemon), ..Self::new(flavor, daemon) };
        let template = TEMPLATES[flavor as usize].get_or_init(|| Self::initialize(flavor)).file("data");
        server.daemon.run(&mut server.daemon.command(&find("cp"), &["-a", &template, "data"]));
        server.start();
        // The engine runs as a user with no special rights, for whom a read-only server is read-only.
        let set_up: &[_] = match flavor {
            Flavor::Postgres => &["CREATE USER app", "CREATE DATABASE app OWNER app"],
            _ => &[
                "CREATE DATABASE app",
                "CREATE USER app@'127.0.0.1'",
                "GRANT ALL ON app.* TO app@'127.0.0.1'",
            ],
        };
        set_up.iter().for_each(|statement| server.admin().run(statement));
        server.into()
    }

    /// A standby of this PostgreSQL server, for which each commit waits from now on.
    pub fn synchronous_standby(&self) -> Arc<Self> {
        let standby = Self { options: self.options.clone(), ..Self::new(self.flavor, Daemon::new()) };
        let backup = format!("-h 127.0.0.1 -p {} -U root -D data -R -c fast --no-sync", self.port);
        standby.daemon.run(&mut standby.command("pg_basebackup", &Vec::from_iter(backup.split(' '))));
        standby.start();
        let mut admin = self.admin();
        admin.run("ALTER SYSTEM SET synchronous_standby_names = '*'");
        admin.run("SELECT pg_reload_conf()");
        while admin.numbers("SELECT count(*) AS n FROM pg_stat_replication WHERE sync_state = 'sync'") == [0]
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        // Commits wait only once the checkpointer has read the setting too.
        admin.run("CHECKPOINT");
        standby.into()
    }

    /// Stops a PostgreSQL server in good order, as before a planned switchover.
    pub fn shut_down(&self) {
        self.daemon.run(&mut self.command("pg_ctl", &["stop", "-D", "data", "-m", "fast"]));
        self.daemon.kill();
    }

    /// A server that is never started. Copying its files is far quicker than making them again.
    fn initialize(flavor: Flavor) -> Self {
        let server = Self::new(flavor, Daemon::new());
        let data = format!("--datadir={}/data", server.daemon.folder.display());
        server.daemon.run(&mut match flavor {
            Flavor::Postgres => server.command(
                "initdb",
                &["-D", "data", "-U", "root", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"],
            ),
            Flavor::Mysql => server.command("mysqld", &["--no-defaults", "--initialize-insecure", &data]),
            _ => {
                let home = mariadb_home();
                let arguments = [
                    "--no-defaults",
                    &home,
                    &data,
                    "--auth-root-authentication-method=normal",
                    "--skip-test-db",
                ];
                server.command("mariadb-install-db", &arguments)
            }
        });
        server
    }

    /// Returns once it takes connections. It syncs nothing to the disk: what it has written survives a kill all the same,
    /// and no test cuts the power.
    pub fn start(&self) {
        let (port, folder) = (self.port, self.daemon.folder.display());
        let (program, arguments) = match self.flavor {
            Flavor::Postgres => (
                "postgres",
                format!(
                    "-D data -h 127.0.0.1 -p {port} -k {folder} -N 300 -c timezone={SERVER_ZONE} -c fsync=off"
                ),
            ),
            flavor => (
                if flavor == Flavor::Mysql { "mysqld" } else { "mariadbd" },
                format!(
                    "--no-defaults --datadir={folder}/data --bind-address=127.0.0.1 --port={port} --socket={folder}/socket \
                     --tmpdir={folder} --secure-file-priv={folder} --max-connections=300 --loose-mysqlx=off \
                     --skip-log-bin --innodb-flush-log-at-trx-commit=2 --innodb-flush-method=nosync --innodb-doublewrite=0"
                ),
            ),
        };
        let mut arguments: Vec<_> =
            arguments.split(' ').chain(self.options.iter().map(String::as_str)).collect();
        // An unpacked MariaDB looks for its translated messages under /usr, and must be told where they are.
        let home = (self.flavor == Flavor::Mariadb).then(mariadb_home);
        arguments.extend(home.as_deref());
        self.daemon
            .start(&mut self.command(program, &arguments), || connection::open(&self.admin_url()).is_ok());
    }

    /// Kills it, with no chance to finish or write anything.
    pub fn crash(&self) {
        self.daemon.kill();
    }

    pub fn url_at(&self, port: u16) -> String {
        format!("{}://app@127.0.0.1:{port}/app", self.flavor.name())
    }

    pub fn admin(&self) -> Box<dyn AnyConnection> {
        connection::open(&self.admin_url()).unwrap()
    }

    fn admin_url(&self) -> String {
        let database = if self.flavor.postgres() { "postgres" } else { "" };
        format!("{}://root@127.0.0.1:{}/{database}", self.flavor.name(), self.port)
    }

    fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mysql = std::env::var_os(MYSQL_HOME).filter(|_| self.flavor == Flavor::Mysql);
        self.daemon.command(
            &mysql.map_or_else(|| find(program), |home| Path::new(&home).join("bin").join(program)),
            arguments,
        )
    }
}

fn mariadb_home() -> String {
    format!("--basedir={}", find("mariadb-install-db").ancestors().nth(2).unwrap().display())
}

/// A PgBouncer in transaction mode, which keeps at most `size` connections to the server as this user.
pub fn pgbouncer(server: &Server, user: &str, size: u32) -> (Daemon, u16) {
    let (daemon, port) = (Daemon::new(), free_port());
    let settings = format!(
        "[databases]\napp = host=127.0.0.1 port={} user={user}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = {size}\nserver_round_robin = 1\n",
        server.port
    );
    std::fs::write(daemon.folder.join("pgbouncer.ini"), settings).unwrap();
    daemon.start(&mut daemon.command(&find("pgbouncer"), &["pgbouncer.ini"]), || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    (daemon, port)
}

/// A process with a folder of its own. Both are gone when the tests end, however they end.
pub struct Daemon {
    folder: PathBuf,
    process: Mutex<Option<Child>>,
    /// Is told the process's id, and cleans up when its input closes.
    janitor: Mutex<Child>,
}

impl Daemon {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("fusee-server-").tempdir().unwrap().keep();
        if is_root() {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let script = r#"while read line; do id=$line; done; [ -z "$id" ] || kill -KILL $id; rm -rf "$0" || rm -rf "$0""#;
        let mut janitor = Command::new("sh");
        janitor
            .args(["-c", script])
            .arg(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            folder,
            process: Mutex::default(),
            janitor: Mutex::new(janitor.process_group(0).spawn().unwrap()),
        }
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let log = File::options().create(true).append(true).open(self.folder.join("log")).unwrap();
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.folder).env("TZ", SERVER_ZONE).env("TMPDIR", &self.folder);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn run(&self, command: &mut Command) {
        assert!(command.status().unwrap().success(), "{command:?} failed:\n{}", self.log());
    }

    /// Starts it again if it ends, as PostgreSQL does while the children of a killed server are still there.
    fn start(&self, command: &mut Command, is_ready: impl Fn() -> bool) {
        let (began, mut process) = (Instant::now(), self.process.lock());
        loop {
            if process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some()) {
                self.tell_janitor(&process.insert(command.spawn().unwrap()).id().to_string());
            }
            std::thread::sleep(Duration::from_millis(50));
            if is_ready() {
                return;
            }
            assert!(began.elapsed() < Duration::from_secs(60), "{command:?} did not start:\n{}", self.log());
        }
    }

    fn kill(&self) {
        if let Some(mut process) = self.process.lock().take() {
            self.tell_janitor("");
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    fn tell_janitor(&self, id: &str) {
        writeln!(self.janitor.lock().stdin.as_mut().unwrap(), "{id}").unwrap();
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        let _ = self.janitor.get_mut().wait();
    }
}

/// Below the ports that outgoing connections get, so that none can take it while a server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 200;
    let mut ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// On the `PATH`, or where Debian keeps servers.
pub fn find(program: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let postgres = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .map(|it| it.unwrap().path().join("bin"));
    let mut candidates =
        std::env::split_paths(&path).chain(postgres).chain(["/usr/sbin".into()]).map(|it| it.join(program));
    candidates
        .find(|it| it.is_file())
        .unwrap_or_else(|| panic!("{program} is not installed; scripts/test gets it"))
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
