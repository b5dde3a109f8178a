//! The jobs or steps that wait to share a commit.
//!
//! Only as many workers serve them as there are connections for transactions, and each goes on while more wait. If every
//! worker took one and waited for a connection, each transaction would run on another thread than the last, at half the rate.

use std::collections::VecDeque;

use parking_lot::Mutex;

pub(crate) struct SharingQueue<M> {
    most_serving: usize,
    inner: Mutex<Inner<M>>,
}

struct Inner<M> {
    waiting: VecDeque<M>,
    serving: usize,
    /// The turns that workers have left to those that serve. A worker goes on only for these, so that a pool with few
    /// threads still gets to its other work.
    turns_left: usize,
}

/// A worker's place among those that serve.
struct Serving<'a, M>(Option<&'a SharingQueue<M>>);

impl<M> SharingQueue<M> {
    pub fn new(most_serving: usize) -> Self {
        Self { most_serving, inner: Inner { waiting: VecDeque::new(), serving: 0, turns_left: 0 }.into() }
    }

    /// One call of [`SharingQueue::take_turn`] must follow.
    pub fn push(&self, member: M) {
        self.inner.lock().waiting.push_back(member);
    }

    /// Has `begin` open a transaction for the first member, and then for further ones, unless enough workers do so already.
    pub fn take_turn(&self, begin: impl Fn(M)) {
        let mut inner = self.inner.lock();
        inner.turns_left += 1;
        if inner.serving == self.most_serving {
            return;
        }
        inner.serving += 1;
        drop(inner);
        let mut serving = Serving(Some(self));
        while let Some(first) = serving.next() {
            begin(first);
        }
    }

    /// Takes the first member. `Err` if that does not fit.
    pub fn take_if(&self, fits: impl FnOnce(&M) -> bool) -> Result<Option<M>, DoesNotFit> {
        let waiting = &mut self.inner.lock().waiting;
        if waiting.front().is_none_or(fits) { Ok(waiting.pop_front()) } else { Err(DoesNotFit) }
    }

    pub fn take_all(&self) -> VecDeque<M> {
        std::mem::take(&mut self.inner.lock().waiting)
    }

    pub fn len(&self) -> usize {
        self.inner.lock().waiting.len()
    }
}

pub(crate) struct DoesNotFit;

impl<M> Serving<'_, M> {
    /// The place is given up under the same lock as the last look, or a turn that is left meanwhile would never be taken.
    fn next(&mut self) -> Option<M> {
        let mut inner = self.0?.inner.lock();
        inner.turns_left = inner.turns_left.min(inner.waiting.len());
        if inner.turns_left == 0 {
            inner.serving -= 1;
            self.0 = None;
            return None;
        }
        inner.turns_left -= 1;
        inner.waiting.pop_front()
    }
}

impl<M> Drop for Serving<'_, M> {
    fn drop(&mut self) {
        self.0.inspect(|queue| queue.inner.lock().serving -= 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn every_member_is_served_once_by_no_more_workers_than_allowed() {
        let (queue, serving, served) = (SharingQueue::new(2), AtomicUsize::new(0), Mutex::new(Vec::new()));
        let begin = |first: u32| {
            assert!(serving.fetch_add(1, SeqCst) < 2);
            std::thread::yield_now();
            let company = queue.take_if(|next| next % 3 == 0).ok().flatten();
            served.lock().extend(company.into_iter().chain([first]));
            serving.fetch_sub(1, SeqCst);
        };
        std::thread::scope(|scope| {
            for worker in 0..8 {
                let (queue, begin) = (&queue, &begin);
                scope.spawn(move || {
                    for member in worker * 1000..(worker + 1) * 1000 {
                        queue.push(member);
                        queue.take_turn(begin);
                    }
                });
            }
        });
        served.lock().sort_unstable();
        assert_eq!(served.into_inner(), Vec::from_iter(0..8000));
    }
}
