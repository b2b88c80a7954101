//! A live copy of one kind of object, cut down to what the server needs of it.

use std::fmt::Debug;
use std::ops::Bound;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use super::Cluster;
use crate::crds::objects::ByName;

/// Whole objects are in memory a page at a time.
const PAGE: u32 = 100;
/// It does not grow in an outage: there are few servers, and every approval would wait for its end.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Mirror<T>(Arc<Mutex<ByName<T>>>);

/// What is to be copied.
pub struct Source<K, T> {
    pub api: Api<K>,
    pub kind: &'static str,
    /// The one object, where the server may see no other.
    pub only: Option<&'static str>,
    pub read: fn(&K) -> T,
}

impl<T: Clone + PartialEq + Send + 'static> Mirror<T> {
    /// Returns once the copy is complete. From then on it outlasts any outage of the API server.
    ///
    /// `changed` is given a name, and what was and is there, once the copy has it and is unlocked.
    pub async fn start<K>(
        cluster: &Cluster,
        Source { api, kind, only, read }: Source<K, T>,
        changed: impl Fn(&str, Option<&T>, Option<&T>) + Send + 'static,
    ) -> Result<Self>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let fields = only.map(|name| format!("metadata.name={name}")).unwrap_or_default();
        // A missing CRD or right is better reported now than retried for ever.
        api.list(&ListParams::default().fields(&fields).limit(1))
            .await
            .map_err(cluster.failed(&format!("list {kind}")))?;
        let (mirror, (ready, is_ready)) = (Self(Arc::default()), oneshot::channel());
        let copy = mirror.clone();
        let put = move |name: String, new: Option<T>| {
            let old = match new.clone() {
                Some(value) => copy.lock().insert(name.clone(), value),
                None => copy.lock().remove(&name),
            };
            if old != new {
                changed(&name, old.as_ref(), new.as_ref());
            }
        };
        let copy = mirror.clone();
        tokio::spawn(async move {
            let config = watcher::Config::default().fields(&fields).page_size(PAGE);
            let mut events = std::pin::pin!(watcher::watcher(api, config));
            let (mut fresh, mut ready, mut warned) = (ByName::new(), Some(ready), None::<Instant>);
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => fresh.clear(),
                    Ok(Event::InitApply(object)) => drop(fresh.insert(object.name_any(), read(&object))),
                    Ok(Event::InitDone) => {
                        let gone: Vec<String> =
                            copy.lock().keys().filter(|n| !fresh.contains_key(*n)).cloned().collect();
                        gone.into_iter().for_each(|name| put(name, None));
                        std::mem::take(&mut fresh).into_iter().for_each(|(name, value)| put(name, Some(value)));
                        ready.take().map(|ready| ready.send(()));
                    }
                    Ok(Event::Apply(object)) => put(object.name_any(), Some(read(&object))),
                    Ok(Event::Delete(object)) => put(object.name_any(), None),
                    Err(error) => {
                        if warned.is_none_or(|at| at.elapsed() > 30 * RETRY) {
                            tracing::warn!("cannot watch {kind}, trying again: {error}");
                            warned = Some(Instant::now());
                        }
                        tokio::time::sleep(RETRY).await;
                    }
                }
            }
        });
        is_ready.await.map_err(|_| anyhow!("the watch on {kind} ended"))?;
        Ok(mirror)
    }

    /// It is taken a page at a time, so that another thread does not hold up the server.
    pub fn copy(&self) -> ByName<T> {
        let mut copy = ByName::new();
        loop {
            let after = copy.keys().next_back().cloned().map_or(Bound::Unbounded, Bound::Excluded);
            let before = copy.len();
            copy.extend(
                self.lock()
                    .range((after, Bound::Unbounded))
                    .take(PAGE as usize)
                    .map(|(name, value)| (name.clone(), value.clone())),
            );
            if copy.len() == before {
                return copy;
            }
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, ByName<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
