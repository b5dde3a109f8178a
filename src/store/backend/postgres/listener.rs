//! `LISTEN` and `NOTIFY`.
//!
//! diesel keeps its socket private, so waiting for a notification without polling takes a bare libpq connection.

use std::any::Any;
use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

use diesel::{PgConnection, QueryResult};
use pq_sys::{ConnStatusType, ExecStatusType, PGconn};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::conninfo::{self, Link};
use crate::error::Result;
use crate::store::conn::Conn;
use crate::store::conn::backend::{Channel, Hear};
use crate::store::conn::endpoint::Endpoint;
use crate::store::sql::values;

/// How soon a listener notices that it should stop. Nothing is sent meanwhile.
const QUIET_MOMENT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How often a borrowed connection's buffer is looked at. That sends nothing either.
const BORROWED_POLL: Duration = Duration::from_millis(10);

pub(super) struct Notifications;

pub(super) fn is_direct(endpoint: &Endpoint) -> Result<bool> {
    let connection: Libpq = conninfo::connect(endpoint)?;
    let pid = connection.run("SELECT pg_backend_pid()").map_err(|cause| endpoint.error(cause))?;
    Ok(pid == Some(connection.announced_pid().to_string()))
}

impl Channel for Notifications {
    fn send(&self, conn: &mut Conn<'_>, message: &str) -> QueryResult<()> {
        let sql = conn.sql("SELECT pg_notify('{wake}', ?)", values![message]);
        conn.execute(sql.reusable(conn.scope.has_sessions)).map(drop)
    }

    fn listen(&self, endpoint: &Endpoint, hear: Hear<'_>) -> Result<()> {
        let (connection, failovers) = endpoint.with_failovers(|| conninfo::connect::<Libpq>(endpoint))?;
        let mut listen = || {
            connection.run(&format!("LISTEN {}wake", endpoint.config.table_prefix))?;
            while hear(connection.next_notification()?.as_deref()) {
                if endpoint.failovers() != failovers {
                    return Err("the server is no longer the primary".to_owned());
                }
            }
            Ok(())
        };
        listen().map_err(|cause: String| endpoint.error(cause))
    }

    fn listen_on(&self, conn: &mut Conn<'_>, hear: Hear<'_>) -> QueryResult<()> {
        conn.run_script("LISTEN {wake}")?;
        loop {
            let connection =
                (conn.driver as &mut dyn Any).downcast_mut::<PgConnection>().expect("this backend's");
            let notification = connection.notifications_iter().next().transpose()?;
            if !hear(notification.as_ref().map(|notification| notification.payload.as_str())) {
                break;
            }
            if notification.is_none() {
                std::thread::sleep(BORROWED_POLL);
            }
        }
        conn.run_script("UNLISTEN {wake}")?;
        let connection =
            (conn.driver as &mut dyn Any).downcast_mut::<PgConnection>().expect("this backend's");
        connection.notifications_iter().try_for_each(|unread| unread.map(drop))
    }
}

/// Owns a connection that is used from one thread and freed on drop, which is what each call below relies on.
struct Libpq(NonNull<PGconn>);

impl Link for Libpq {
    fn open(conninfo: &str) -> Result<Self, String> {
        Self::connect(conninfo)
    }

    fn ask(&mut self, query: &str) -> Option<String> {
        self.run(query).ok()?
    }
}

#[expect(unsafe_code)]
impl Libpq {
    fn connect(url: &str) -> Result<Self, String> {
        let url = CString::new(url).map_err(|_| "the URL holds a NUL")?;
        // SAFETY: `url` is a C string. libpq returns null or a connection that the caller must free.
        let connection =
            Self(NonNull::new(unsafe { pq_sys::PQconnectdb(url.as_ptr()) }).ok_or("out of memory")?);
        // SAFETY: the connection is live.
        match unsafe { pq_sys::PQstatus(connection.0.as_ptr()) } {
            ConnStatusType::CONNECTION_OK => Ok(connection),
            _ => Err(connection.last_error()),
        }
    }

    /// The process id from the handshake, which a pooler makes up.
    fn announced_pid(&self) -> i32 {
        // SAFETY: the connection is live.
        unsafe { pq_sys::PQbackendPID(self.0.as_ptr()) }
    }

    /// Runs a statement, and returns its first value if it has rows.
    fn run(&self, sql: &str) -> Result<Option<String>, String> {
        let sql = CString::new(sql).map_err(|error| error.to_string())?;
        // SAFETY: libpq accepts a null result in each of these calls, and a value is copied before it is freed.
        unsafe {
            let result = pq_sys::PQexec(self.0.as_ptr(), sql.as_ptr());
            let outcome = match pq_sys::PQresultStatus(result) {
                ExecStatusType::PGRES_COMMAND_OK => Ok(None),
                ExecStatusType::PGRES_TUPLES_OK => Ok(NonNull::new(pq_sys::PQgetvalue(result, 0, 0))
                    .map(|value| CStr::from_ptr(value.as_ptr()).to_string_lossy().into_owned())),
                _ => Err(self.last_error()),
            };
            pq_sys::PQclear(result);
            outcome
        }
    }

    /// Waits for a notification, for a quiet moment at most.
    fn next_notification(&self) -> Result<Option<String>, String> {
        if let Some(payload) = self.buffered_notification() {
            return Ok(Some(payload));
        }
        // SAFETY: the connection is live, and a socket that is not negative stays open until the next libpq call.
        let socket = match unsafe { pq_sys::PQsocket(self.0.as_ptr()) } {
            ..0 => return Err(self.last_error()),
            socket => unsafe { BorrowedFd::borrow_raw(socket) },
        };
        // An interrupted wait is as good as a quiet one.
        let _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&QUIET_MOMENT));
        // SAFETY: the connection is live.
        match unsafe { pq_sys::PQconsumeInput(self.0.as_ptr()) } {
            0 => Err(self.last_error()),
            _ => Ok(self.buffered_notification()),
        }
    }

    fn buffered_notification(&self) -> Option<String> {
        // SAFETY: a notification is one allocation with a C string as payload, which is copied before it is freed.
        unsafe {
            let notification = NonNull::new(pq_sys::PQnotifies(self.0.as_ptr()))?;
            let payload = CStr::from_ptr(notification.as_ref().extra).to_string_lossy().into_owned();
            pq_sys::PQfreemem(notification.as_ptr().cast());
            Some(payload)
        }
    }

    fn last_error(&self) -> String {
        // SAFETY: libpq returns a C string that lives until the next call.
        unsafe { CStr::from_ptr(pq_sys::PQerrorMessage(self.0.as_ptr())) }.to_string_lossy().into_owned()
    }
}

#[expect(unsafe_code)]
impl Drop for Libpq {
    fn drop(&mut self) {
        // SAFETY: this is the connection's only owner.
        unsafe { pq_sys::PQfinish(self.0.as_ptr()) }
    }
}
