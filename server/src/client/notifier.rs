//! Wakes the connections of the hosts that a change concerns, and no others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use billet_api::identity::PublicKey;
use tokio::sync::watch::{Receiver, Sender};

#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<HashMap<PublicKey, Sender<()>>>>);

impl Notifier {
    fn lock(&self) -> MutexGuard<'_, HashMap<PublicKey, Sender<()>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn subscribe(&self, key: PublicKey) -> Receiver<()> {
        let mut all = self.lock();
        // Those who have left are forgotten before the table grows.
        if all.len() == all.capacity() {
            all.retain(|_, sender| !sender.is_closed());
        }
        all.entry(key).or_default().subscribe()
    }

    pub fn tell(&self, key: PublicKey) {
        self.lock().get(&key).map(|sender| sender.send(()));
    }

    pub fn tell_all(&self) {
        self.lock().values().for_each(|sender| sender.send_replace(()));
    }
}

#[cfg(test)]
mod tests {
    use billet_api::identity::SecretKey;

    use super::*;

    #[test]
    fn only_those_concerned_are_woken_and_passers_by_leave_nothing() {
        let (news, key) = (Notifier::default(), |n: u8| SecretKey::for_server(&[n; 32]).public());
        let (first, second) = (news.subscribe(key(1)), news.subscribe(key(2)));
        (3..200).for_each(|n| drop(news.subscribe(key(n))));
        assert!(news.lock().len() < 20);
        news.tell(key(1));
        assert_eq!([first.has_changed().unwrap(), second.has_changed().unwrap()], [true, false]);
        news.tell_all();
        assert!(second.has_changed().unwrap());
    }
}
