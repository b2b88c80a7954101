//! Connects an operator to a host that is waiting at this replica.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use billet_api::identity::PublicKey;
use billet_api::ops::Delivery;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use tokio::sync::{Notify, oneshot};

pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;
/// Takes the host's answer, or its cause for giving none.
pub type Reply = oneshot::Sender<Result<Body, String>>;
pub type Line = oneshot::Sender<(Delivery, Reply)>;

pub fn whole(bytes: Vec<u8>) -> Body {
    Full::new(Bytes::from(bytes)).map_err(|never| match never {}).boxed_unsync()
}

#[derive(Default)]
pub struct CommandRouter {
    /// Only a host's newest wait counts: an older one may be from before a power cut.
    waiting: Mutex<HashMap<PublicKey, Line>>,
    arrival: Notify,
}

impl CommandRouter {
    fn lock(&self) -> MutexGuard<'_, HashMap<PublicKey, Line>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when `until` is over or a command has come. A command that comes just then is not lost.
    pub async fn wait(&self, host: PublicKey, until: impl Future) -> Option<(Delivery, Reply)> {
        let (line, mut commands) = oneshot::channel();
        {
            let mut waiting = self.lock();
            if waiting.len() == waiting.capacity() {
                waiting.retain(|_, line| !line.is_closed());
            }
            waiting.insert(host, line);
        }
        self.arrival.notify_waiters();
        tokio::select! {
            biased;
            Ok(command) = &mut commands => Some(command),
            _ = until => None,
        }
    }

    /// The line to a host, as soon as it waits.
    pub async fn find(&self, host: PublicKey, patience: Duration) -> Option<Line> {
        let search = async {
            loop {
                let arrival = self.arrival.notified();
                if let Some(line) = self.lock().remove(&host).filter(|line| !line.is_closed()) {
                    return line;
                }
                arrival.await;
            }
        };
        tokio::time::timeout(patience, search).await.ok()
    }

    /// Gives back a line that was not used.
    pub fn release(&self, host: PublicKey, line: Line) {
        self.lock().entry(host).or_insert(line);
        self.arrival.notify_waiters();
    }

    pub fn is_waiting(&self, host: PublicKey) -> bool {
        self.lock().get(&host).is_some_and(|line| !line.is_closed())
    }

    pub fn count(&self) -> usize {
        self.lock().values().filter(|line| !line.is_closed()).count()
    }
}
