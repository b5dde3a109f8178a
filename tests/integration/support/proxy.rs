//! A loopback proxy that can swallow traffic and close nothing.
//!
//! A connection that has lost a byte stays silent for good, which is the worst that a network can do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::Db;
use super::server::free_port;

pub struct Proxy {
    pub url: String,
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_swallowing: AtomicBool,
    is_closed: AtomicBool,
    messages: AtomicUsize,
    last_words: Mutex<Option<[&'static str; 2]>>,
    sockets: Mutex<Vec<TcpStream>>,
}

impl Proxy {
    pub fn to(db: &Db) -> Self {
        let (port, target, shared) = (free_port(), db.server().port, Arc::<Shared>::default());
        let (listener, state) = (TcpListener::bind(("127.0.0.1", port)).unwrap(), shared.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst)) {
                let (server, is_silent) =
                    (TcpStream::connect(("127.0.0.1", target)).unwrap(), Arc::<AtomicBool>::default());
                for (from, to, is_request) in [(&client, &server, true), (&server, &client, false)] {
                    let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                    let (state, is_silent) = (state.clone(), is_silent.clone());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || relay(from, to, is_request, &state, &is_silent));
                }
                state.sockets.lock().extend([client, server]);
            }
        });
        Self { url: db.server().url_at(port), port, shared }
    }

    pub fn swallow(&self, is_swallowing: bool) {
        self.shared.is_swallowing.store(is_swallowing, SeqCst);
    }

    /// Delivers the next request that holds this text, and nothing after it on that connection.
    pub fn fall_silent_after(&self, text: &'static str) {
        self.fall_silent_after_both("", text);
    }

    /// As [`Proxy::fall_silent_after`], but only on a connection that has sent the first text before.
    pub fn fall_silent_after_both(&self, first: &'static str, last: &'static str) {
        *self.shared.last_words.lock() = Some([first, last]);
    }

    /// Each request and its answer is one message each way.
    pub fn requests(&self) -> usize {
        self.shared.messages.load(SeqCst) / 2
    }

    pub fn has_fallen_silent(&self) -> bool {
        self.shared.last_words.lock().is_none()
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, is_request: bool, shared: &Shared, is_silent: &AtomicBool) {
    let (mut buffer, mut has_sent_first) = ([0; 16 << 10], false);
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if is_silent.load(SeqCst) || shared.is_swallowing.load(SeqCst) {
            is_silent.store(true, SeqCst);
            continue;
        }
        let is_last = |[first, last]: &mut [&str; 2]| {
            let request = String::from_utf8_lossy(&buffer[..length]);
            has_sent_first |= request.contains(*first);
            has_sent_first && request.contains(*last)
        };
        if is_request && shared.last_words.lock().take_if(is_last).is_some() {
            is_silent.store(true, SeqCst);
        }
        shared.messages.fetch_add(1, SeqCst);
        let _ = to.write_all(&buffer[..length]);
    }
    if !is_silent.load(SeqCst) {
        let _ = to.shutdown(Shutdown::Both);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
        self.shared.sockets.lock().drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}
