//! Keeps a copy of a list of Kubernetes objects, cut down to what a host needs of each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::access::{Access, ApiAccess};
use super::object::{Metadata, Object};
use crate::model::channel::Output;

/// How long the API server keeps a watch open. A server that has hung is noticed a little after that.
const WATCH: Duration = Duration::from_secs(120);
/// Kubernetes is made for 150,000 pods, and for fewer of anything else. A copy with this many lacks some.
pub const MAX_OBJECTS: usize = 200_000;

pub struct Watch<'a, T> {
    pub api: &'a ApiAccess,
    /// How to read the list, and its path with a query or just `?`.
    pub source: fn(&ApiAccess) -> Option<(Access, String)>,
    pub digest: fn(&Object) -> T,
    /// By the object's namespace, if it has one, and its name.
    pub copy: &'a Output<Option<BTreeMap<String, T>>>,
    /// Is given each failure with the length of the outage, and `None` when that is over.
    pub outage: &'a dyn Fn(Option<(String, Duration)>),
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

impl<T: Clone + PartialEq> Watch<'_, T> {
    pub async fn run(&self) -> Infallible {
        let mut api = self.api.clone();
        loop {
            let current = (self.source)(&api);
            let mut following = Box::pin(self.persevere(current.as_ref()));
            while (self.source)(&api) == current {
                tokio::select! {
                    () = &mut following => {}
                    () = api.changed() => {}
                }
            }
        }
    }

    /// Never returns. What is known stays in force through an outage.
    async fn persevere(&self, source: Option<&(Access, String)>) {
        let Some((access, path)) = source else { return std::future::pending().await };
        let mut last_heard = Instant::now();
        loop {
            if let Err(error) = self.follow(access, path, &mut last_heard).await {
                (self.outage)(Some((format!("{}: {error:#}", access.server), last_heard.elapsed())));
            }
            tokio::time::sleep((last_heard.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(20))).await;
        }
    }

    /// Returns when the watch has fallen too far behind.
    async fn follow(&self, access: &Access, path: &str, last_heard: &mut Instant) -> Result<()> {
        let mut server = access.connect().await?;
        let mut get = async |query: String| server.get(&format!("{path}&{query}")).await;
        let (mut all, mut page) = (BTreeMap::new(), Metadata::default());
        while page.resource_version.is_empty() || (!page.r#continue.is_empty() && all.len() < MAX_OBJECTS) {
            let line = get(format!("limit=50&continue={}", page.r#continue)).await?.next(WATCH).await?;
            let list: Object = serde_json::from_slice(&line.context("the list is empty")?)?;
            anyhow::ensure!(!list.metadata.resource_version.is_empty(), "the list has no version");
            all.extend(list.items.iter().map(|item| (item.metadata.key(), (self.digest)(item))));
            page = list.metadata;
        }
        self.copy.set(Some(all));
        (self.outage)(None);
        let mut version = page.resource_version;
        loop {
            *last_heard = Instant::now();
            let query =
                format!("watch=1&allowWatchBookmarks=1&timeoutSeconds={}&resourceVersion={version}", WATCH.as_secs());
            let mut lines = get(query).await?;
            while let Some(line) = lines.next(WATCH + Duration::from_secs(15)).await? {
                // An error is a Status, whose own `status` is text.
                let Ok(Event { r#type, object }) = serde_json::from_slice(&line) else { return Ok(()) };
                if self.copy.get().iter().any(|all| all.len() >= MAX_OBJECTS) {
                    tokio::time::sleep(WATCH).await;
                    return Ok(());
                }
                let (key, value) = (object.metadata.key(), (self.digest)(&object));
                // An edit copies the whole list if a reader has it, and most events change nothing that is kept.
                let is_news = self.copy.get().iter().any(|all| all.get(&key) != Some(&value));
                if r#type == "DELETED" {
                    self.copy.edit(|all| all.as_mut().is_some_and(|all| all.remove(&key).is_some()));
                } else if r#type != "BOOKMARK" && is_news {
                    self.copy.edit(|all| all.as_mut().map(|all| all.insert(key, value)).is_some());
                }
                (version, *last_heard) = (object.metadata.resource_version, Instant::now());
            }
            // A server that ends every watch at once must not be asked without pause.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
