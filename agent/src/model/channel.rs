//! How components are joined: a value that one writes and others read, and a request that one answers.
//!
//! A reader gets a snapshot and holds no lock, so it can never hold up the writer, which may be on another thread.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

/// The writer's end of a value.
pub struct Output<T>(watch::Sender<Arc<T>>);

/// A reader's end of a value.
pub struct Input<T>(watch::Receiver<Arc<T>>);

impl<T> Output<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(Arc::new(value)))
    }

    pub fn input(&self) -> Input<T> {
        Input(self.0.subscribe())
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// Wakes the readers only if the value is new.
    pub fn set(&self, value: T)
    where
        T: PartialEq,
    {
        self.0.send_if_modified(|held| {
            let is_new = **held != value;
            *held = Arc::new(value);
            is_new
        });
    }

    /// The same for a part of the value. `change` must not use this channel.
    pub fn modify(&self, change: impl FnOnce(&mut T))
    where
        T: Clone + PartialEq,
    {
        self.edit(|value| {
            let before = value.clone();
            change(value);
            *value != before
        });
    }

    /// For a value that is too large to compare: `change` says whether it has changed anything.
    pub fn edit(&self, change: impl FnOnce(&mut T) -> bool)
    where
        T: Clone,
    {
        self.0.send_if_modified(|held| change(Arc::make_mut(held)));
    }
}

impl<T> Input<T> {
    /// One that never changes.
    pub fn fixed(value: T) -> Self {
        Output::new(value).input()
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// The same, after which [`Input::changed`] waits for the next value.
    pub fn latest(&mut self) -> Arc<T> {
        self.0.borrow_and_update().clone()
    }

    pub fn mark_seen(&mut self) {
        self.0.mark_unchanged();
    }

    pub fn has_changed(&self) -> bool {
        self.0.has_changed().unwrap_or(false)
    }

    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// The first value that is as `wanted`, which may be the present one.
    pub async fn wait_for(&self, wanted: impl Fn(&T) -> bool) -> Arc<T> {
        let mut input = self.clone();
        loop {
            let value = input.latest();
            if wanted(&value) {
                return value;
            }
            input.changed().await;
        }
    }
}

impl<T: Default> Default for Output<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Clone for Output<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A clone has seen the present value.
impl<T> Clone for Input<T> {
    fn clone(&self) -> Self {
        let mut receiver = self.0.clone();
        receiver.mark_unchanged();
        Self(receiver)
    }
}

pub struct Requester<Request, Reply>(mpsc::UnboundedSender<(Request, oneshot::Sender<Reply>)>);

pub struct Requests<Request, Reply>(Mutex<mpsc::UnboundedReceiver<(Request, oneshot::Sender<Reply>)>>);

/// The queue needs no bound, since each requester waits for its reply.
pub fn requests<Request, Reply>() -> (Requester<Request, Reply>, Requests<Request, Reply>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Requester(sender), Requests(Mutex::new(receiver)))
}

impl<Request, Reply> Requester<Request, Reply> {
    /// Returns once the request has been carried out, and all that follows from it is published.
    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let (sender, reply) = oneshot::channel();
        let _ = self.0.send((request, sender));
        reply.await.context("another component of the agent has not answered")
    }
}

impl<Request, Reply> Requests<Request, Reply> {
    /// Answers one request after the other.
    pub async fn serve(&self, answer: impl AsyncFn(Request) -> Reply) -> Infallible {
        let mut requests = self.0.lock().await;
        while let Some((request, reply)) = requests.recv().await {
            let _ = reply.send(answer(request).await);
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_wake_only_for_a_new_value_and_keep_their_snapshot() {
        let output = Output::new(vec![1]);
        let mut input = output.input();
        let snapshot = input.latest();
        output.set(vec![1]);
        output.modify(|value| value.sort_unstable());
        assert!(!input.has_changed());
        output.modify(|value| value.push(2));
        assert!(input.has_changed() && !input.clone().has_changed());
        assert_eq!((&*snapshot, &*input.latest()), (&vec![1], &vec![1, 2]));
    }
}
