//! Waits at `billet serve` for news and for operators' commands.

use std::collections::VecDeque;
use std::time::Duration;

use billet_wire::LinkError;
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::native::Link;
use super::session::Session;

/// The latest two waits. One that is given up stays open, because a command may be on its way along it. The server
/// sends commands only along the newest, so any before these two has long been out of use.
#[derive(Default)]
pub struct LongPoll(VecDeque<AbortHandle>);

impl LongPoll {
    /// Returns when it is worth calling the server again, with the connection if it is still of use. A server that
    /// cannot tell is called after `otherwise`.
    pub async fn wait(
        &mut self,
        session: &Session,
        link: Option<Link>,
        otherwise: Duration,
        jitter: u8,
    ) -> Option<Link> {
        let Some(mut link) = link else { return std::future::pending().await };
        let commands = session.to_ops.clone();
        let wait = tokio::spawn(async move {
            match link.client.wait().await {
                Ok(None) => return Some(link),
                Ok(Some(delivery)) => drop(commands.send((delivery, link.client))),
                Err(LinkError::Refused { .. }) => sleep(otherwise).await,
                // A replica that stops lets go of all its hosts at once.
                Err(_) => sleep(Duration::from_millis(8) * jitter.into()).await,
            }
            None
        });
        self.0.push_front(wait.abort_handle());
        self.0.iter().skip(2).for_each(AbortHandle::abort);
        self.0.truncate(2);
        wait.await.ok().flatten()
    }
}
