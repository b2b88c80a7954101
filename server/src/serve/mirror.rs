//! A live copy of one kind of object, cut down to what the server needs of it.

use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use kube::api::ListParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::Cluster;
use crate::objects::ByName;

pub struct Mirror<T>(Arc<Mutex<ByName<T>>>);

impl<T: Send + 'static> Mirror<T> {
    /// Returns once the copy is complete. From then on it outlasts any outage of the API server.
    pub async fn start<K>(cluster: &Cluster, api: Api<K>, kind: &'static str, read: fn(&K) -> T) -> Result<Self>
    where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        // A missing CRD or right is better reported now than retried for ever.
        api.list(&ListParams::default().limit(1)).await.map_err(cluster.failed(&format!("list {kind}")))?;
        let (mirror, (ready, is_ready)) = (Self(Arc::default()), oneshot::channel());
        let copy = Self(mirror.0.clone());
        tokio::spawn(async move {
            let mut events = std::pin::pin!(watcher::watcher(api, watcher::Config::default()).default_backoff());
            let (mut fresh, mut ready) = (ByName::new(), Some(ready));
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => fresh.clear(),
                    Ok(Event::InitApply(object)) => drop(fresh.insert(object.name_any(), read(&object))),
                    Ok(Event::InitDone) => {
                        *copy.lock() = std::mem::take(&mut fresh);
                        ready.take().map(|ready| ready.send(()));
                    }
                    Ok(Event::Apply(object)) => {
                        let value = read(&object);
                        copy.lock().insert(object.name_any(), value);
                    }
                    Ok(Event::Delete(object)) => drop(copy.lock().remove(&object.name_any())),
                    Err(error) => tracing::warn!("cannot watch {kind}, trying again: {error}"),
                }
            }
        });
        is_ready.await.map_err(|_| anyhow!("the watch on {kind} ended"))?;
        Ok(mirror)
    }

    pub fn lock(&self) -> MutexGuard<'_, ByName<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
