//! Decides who gets the next connection, so that handlers can never starve the engine.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

/// The acquisition threads, completion, renewal and the listener.
const ENGINE_CONNECTIONS: usize = 5;
const GIVE_UP_CHECK: Duration = Duration::from_millis(50);

/// Who asks for a connection, from the most urgent to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    /// The renewal of locks, which are lost if it waits too long.
    Renewal,
    Engine,
    /// One short call of the client's, such as an enqueue.
    Client,
    /// A transaction that runs the application's code, which may take any length of time.
    Transaction,
}

/// The most that may be held at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    pub all: usize,
    engine: usize,
    /// Clients and transactions together.
    others: usize,
    pub transactions: usize,
}

impl Limits {
    pub const ONE_AT_A_TIME: Self = Self { all: 1, engine: 1, others: 1, transactions: 1 };

    /// Transactions leave the engine its share, and one more for the enqueues that they may wait on. In the smallest
    /// pools those enqueues borrow from the engine's share instead.
    ///
    /// On a server, one connection stays free for cancelling calls. Two are the least that work, so they spare none.
    pub fn of_pool(size: usize, is_server: bool) -> Self {
        let (all, engine) = ((size - usize::from(is_server)).max(2), ENGINE_CONNECTIONS.min(size / 2));
        let transactions = (all - engine - 1).max(1);
        Self { all, engine, others: transactions + 1, transactions }
    }

    /// A listener keeps its connection, so it needs a share that can spare one.
    pub fn can_spare_a_listener(self) -> bool {
        self.engine >= 3
    }

    fn admit(self, held: [usize; 4], caller: Caller) -> bool {
        let [renewals, other_engine_calls, clients, transactions] = held;
        let engine = renewals + other_engine_calls;
        engine + clients + transactions < self.all
            && match caller {
                // In a small pool, a few stalled calls fill the engine's share. Renewal then takes any free connection.
                Caller::Renewal => engine < ENGINE_CONNECTIONS,
                Caller::Engine => engine < self.engine,
                Caller::Client => clients + transactions < self.others,
                Caller::Transaction => {
                    clients + transactions < self.others && transactions < self.transactions
                }
            }
    }
}

pub(super) struct ConnectionLimiter {
    pub limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held: [usize; 4],
    /// The callers that are waiting. None of them can be admitted at present, because each release passes its
    /// connection straight to the first that can.
    waiting: VecDeque<(Caller, Sender<()>)>,
}

pub(super) struct Permit {
    limiter: Arc<ConnectionLimiter>,
    caller: Caller,
}

impl ConnectionLimiter {
    pub fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, state: Mutex::default() })
    }

    /// Waits in turn, with renewal first and transactions last, until admitted or until `give_up` says so.
    pub fn enter(self: &Arc<Self>, caller: Caller, give_up: &dyn Fn() -> bool) -> Option<Permit> {
        let mut state = self.state.lock();
        if self.limits.admit(state.held, caller) {
            state.held[caller as usize] += 1;
            return Some(Permit { limiter: self.clone(), caller });
        }
        let (admit, admitted) = crossbeam_channel::bounded(1);
        state.waiting.push_back((caller, admit.clone()));
        drop(state);
        while admitted.recv_timeout(GIVE_UP_CHECK).is_err() {
            if give_up() {
                let mut state = self.state.lock();
                if let Some(place) = state.waiting.iter().position(|(_, waiter)| waiter.same_channel(&admit))
                {
                    state.waiting.remove(place);
                    return None;
                }
            }
        }
        Some(Permit { limiter: self.clone(), caller })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.limiter.state.lock();
        state.held[self.caller as usize] -= 1;
        let admissible = state
            .waiting
            .iter()
            .enumerate()
            .filter(|(_, (caller, _))| self.limiter.limits.admit(state.held, *caller));
        let rank = |caller: Caller| (caller != Caller::Renewal, caller == Caller::Transaction);
        let next = admissible.min_by_key(|(_, (caller, _))| rank(*caller)).map(|(place, _)| place);
        if let Some((caller, admit)) = next.and_then(|place| state.waiting.remove(place)) {
            state.held[caller as usize] += 1;
            let _ = admit.send(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(limiter: &Arc<ConnectionLimiter>, caller: Caller) -> Vec<Permit> {
        let has_place = || limiter.limits.admit(limiter.state.lock().held, caller);
        std::iter::from_fn(|| has_place().then(|| limiter.enter(caller, &|| true).unwrap())).collect()
    }

    #[test]
    fn transactions_leave_room_for_the_engine_and_for_an_enqueue() {
        for size in 2..=30 {
            let limiter = ConnectionLimiter::new(Limits::of_pool(size, true));
            let transactions = fill(&limiter, Caller::Transaction);
            assert!((1..size).contains(&transactions.len()), "pool of {size}");
            assert!(!fill(&limiter, Caller::Client).is_empty(), "pool of {size}");
            let engine = fill(&limiter, Caller::Engine);
            assert_eq!(engine.len(), (size / 2).min(5), "pool of {size}");
            let held = transactions.len() + engine.len() + fill(&limiter, Caller::Client).len();
            assert_eq!(held, (size - 1).max(2), "pool of {size}");
        }
    }

    #[test]
    fn renewal_goes_first_and_a_transaction_last_whoever_waited_longer() {
        let limiter = ConnectionLimiter::new(Limits::ONE_AT_A_TIME);
        let order = Mutex::new(Vec::new());
        let first = limiter.enter(Caller::Transaction, &|| false);
        std::thread::scope(|scope| {
            for (waiting, caller) in
                [Caller::Transaction, Caller::Engine, Caller::Renewal].into_iter().enumerate()
            {
                let (limiter, order) = (&limiter, &order);
                scope
                    .spawn(move || limiter.enter(caller, &|| false).map(|_permit| order.lock().push(caller)));
                while limiter.state.lock().waiting.len() == waiting {
                    std::thread::yield_now();
                }
            }
            assert!(limiter.enter(Caller::Client, &|| true).is_none());
            drop(first);
        });
        assert_eq!(order.into_inner(), [Caller::Renewal, Caller::Engine, Caller::Transaction]);
    }
}
