//! A pool of connections that always has room: when it is full, whoever holds most loses their oldest.

use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use tokio::sync::oneshot;

use crate::rules::limits;

pub struct ConnectionLimiter<Owner> {
    capacity: usize,
    /// The most for one owner.
    each: usize,
    /// Oldest first. Dropping a sender ends its connection.
    inside: Mutex<Vec<(Owner, oneshot::Sender<()>)>>,
}

/// A place in the pool, given up when dropped.
pub struct Pass(oneshot::Receiver<()>);

impl<Owner: Eq + Hash> ConnectionLimiter<Owner> {
    pub fn new(capacity: usize, each: usize) -> Self {
        Self { capacity, each, inside: Mutex::default() }
    }

    pub fn enter(&self, owner: Owner) -> Pass {
        let mut inside = self.inside.lock().unwrap_or_else(PoisonError::into_inner);
        inside.retain(|(_, sender)| !sender.is_closed());
        let mut own = inside.iter().enumerate().rev().filter(|(_, (other, _))| *other == owner);
        if let Some((oldest, _)) = own.nth(self.each - 1) {
            inside.remove(oldest);
        } else if inside.len() >= self.capacity
            && let Some(victim) = limits::victim(&inside.iter().map(|(owner, _)| owner).collect::<Vec<&Owner>>())
        {
            inside.remove(victim);
        }
        let (sender, receiver) = oneshot::channel();
        inside.push((owner, sender));
        Pass(receiver)
    }
}

impl Pass {
    /// Runs `work` unless, or until, the place is taken away. After `None` the pass is spent.
    pub async fn guard<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = &mut self.0 => None,
            value = work => Some(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_owner_cannot_fill_the_pool() {
        let limiter = ConnectionLimiter::new(100, 2);
        let mut passes = ["a", "b", "a", "a"].map(|owner| limiter.enter(owner));
        for (pass, is_open) in passes.iter_mut().zip([false, true, true, true]) {
            assert_eq!(pass.guard(async {}).await.is_some(), is_open);
        }
    }

    #[tokio::test]
    async fn a_flood_closes_its_own_connections() {
        let limiter = ConnectionLimiter::new(3, 3);
        let mut honest = limiter.enter("honest");
        let mut flood: Vec<Pass> = (0..10).map(|_| limiter.enter("flood")).collect();
        assert_eq!(honest.guard(async {}).await, Some(()));
        assert_eq!(flood[7].guard(async {}).await, None);
        assert_eq!(flood[8].guard(async {}).await, Some(()));
    }
}
