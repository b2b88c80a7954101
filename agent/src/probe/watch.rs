//! Keeps a copy of a list of Kubernetes objects, cut down to what a host needs of each.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_sys::files;
use billet_wire::{ApiServer, Lines, LinkError};
use serde::Deserialize;
use serde_json::Value;

use super::access::{Access, ApiAccess};
use super::object::{Metadata, Object};
use crate::model::channel::Output;

/// How long the API server keeps a watch open.
const WATCH: Duration = Duration::from_secs(120);
/// A server that says nothing for so long has hung.
const SILENCE: Duration = Duration::from_secs(135);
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

impl Event {
    /// `None` if the server has ended the watch with an error. Its object is then a Status, whose own `status` is text.
    fn read(line: &[u8]) -> Result<Option<Self>> {
        match serde_json::from_slice(line) {
            Err(_) if serde_json::from_slice::<Value>(line)?.get("type").is_some_and(|kind| kind == "ERROR") => {
                Ok(None)
            }
            read => read.map(Some).context("an event cannot be read"),
        }
    }
}

/// The objects, and the version to go on from.
type List<T> = (BTreeMap<String, T>, String);

fn watch(path: &str, from: &str) -> String {
    format!("{path}&watch=1&allowWatchBookmarks=1&timeoutSeconds={}&{from}", WATCH.as_secs())
}

/// All hosts lose the API server at once, so each cuts its pause by up to half, and they do not come back at once.
fn pause(outage: Duration, jitter: u8) -> Duration {
    (outage / 4).clamp(Duration::from_secs(1), Duration::from_secs(20)) * (257 + u32::from(jitter)) / 512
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
            let [jitter] = files::random().unwrap_or_default();
            tokio::time::sleep(pause(last_heard.elapsed(), jitter)).await;
        }
    }

    /// The whole list as the first events of a watch, which takes one request. `None` if the server will not do that,
    /// as Kubernetes 1.33 will not, or ends too soon.
    async fn streamed(&self, server: &mut ApiServer, path: &str) -> Result<Option<(List<T>, Lines)>> {
        let mut lines = match server.get(&watch(path, "sendInitialEvents=true&resourceVersionMatch=NotOlderThan")).await
        {
            Err(LinkError::Refused { status: 400 | 422, .. }) => return Ok(None),
            answer => answer?,
        };
        let mut all = BTreeMap::new();
        while let Some(line) = lines.next(SILENCE).await? {
            let Some(Event { r#type, object }) = Event::read(&line)? else { break };
            if r#type == "ADDED" {
                all.insert(object.metadata.key(), (self.digest)(&object));
            }
            if all.len() >= MAX_OBJECTS || (r#type == "BOOKMARK" && object.metadata.annotations.ends_list.is_some()) {
                return Ok(Some(((all, object.metadata.resource_version), lines)));
            }
        }
        Ok(None)
    }

    async fn paged(&self, server: &mut ApiServer, path: &str) -> Result<(List<T>, Lines)> {
        let (mut all, mut page) = (BTreeMap::new(), Metadata::default());
        while page.resource_version.is_empty() || (!page.r#continue.is_empty() && all.len() < MAX_OBJECTS) {
            let line = server.get(&format!("{path}&limit=50&continue={}", page.r#continue)).await?.next(WATCH).await?;
            let list: Object = serde_json::from_slice(&line.context("the list is empty")?)?;
            anyhow::ensure!(!list.metadata.resource_version.is_empty(), "the list has no version");
            all.extend(list.items.iter().map(|item| (item.metadata.key(), (self.digest)(item))));
            page = list.metadata;
        }
        let lines = server.get(&watch(path, &format!("resourceVersion={}", page.resource_version))).await?;
        Ok(((all, page.resource_version), lines))
    }

    /// Returns when the watch has fallen too far behind.
    async fn follow(&self, access: &Access, path: &str, last_heard: &mut Instant) -> Result<()> {
        let mut server = access.connect().await?;
        let ((all, mut version), mut lines) = match self.streamed(&mut server, path).await? {
            Some(begun) => begun,
            None => {
                server = access.connect().await?;
                self.paged(&mut server, path).await?
            }
        };
        self.copy.set(Some(all));
        (self.outage)(None);
        loop {
            *last_heard = Instant::now();
            while let Some(line) = lines.next(SILENCE).await? {
                let Some(Event { r#type, object }) = Event::read(&line)? else { return Ok(()) };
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
            lines = server.get(&watch(path, &format!("resourceVersion={version}"))).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bookmark_is_read_an_error_ends_the_watch_and_anything_else_is_a_fault() {
        let read = |kind: &str, rest: &str| {
            let line = format!(r#"{{"type":"{kind}","object":{{"metadata":{{"resourceVersion":"7"}},{rest}}}}}"#);
            Event::read(line.as_bytes()).ok().map(|event| event.map(|event| event.object.metadata.resource_version))
        };
        // As Kubernetes 1.34 has them for pods, policies and Nodes.
        for rest in
            [r#""spec":{"containers":null}"#, r#""spec":{"podSelector":{}}"#, r#""status":{"nodeInfo":{"bootID":""}}"#]
        {
            assert_eq!(read("BOOKMARK", rest), Some(Some("7".into())));
        }
        assert_eq!(read("ERROR", r#""status":"Failure","code":410"#), Some(None));
        assert_eq!(read("ADDED", r#""spec":{"containers":7}"#), None);
    }

    #[test]
    fn hosts_come_back_over_a_span_that_grows_with_the_outage() {
        for (outage, span) in [(0, [501, 1000]), (60, [7529, 15_000]), (86_400, [10_039, 20_000])] {
            assert_eq!([0, u8::MAX].map(|jitter| pause(Duration::from_secs(outage), jitter).as_millis()), span);
        }
    }
}
