//! What many simulated hosts need: a thread to live on, one approval, and their objects in the cluster.

use anyhow::Result;
use billet_api::identity::record::Record;
use billet_qemu::output;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::{Simulated, Site};

/// Its tasks run until it is dropped.
pub struct Tasks {
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl Tasks {
    pub fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::spawn(move || runtime.block_on(stopped));
        Ok(Self { runtime: handle, _stop: stop })
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }
}

fn list(items: &[Value]) -> String {
    json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string()
}

impl Site<'_> {
    /// The arguments of `billet` that approve these hosts from a list, each in its instance group.
    pub fn approval_of<'a>(&self, hosts: impl Iterator<Item = (&'a Simulated, &'a str)>) -> Result<Vec<String>> {
        let (mut rows, mut records) = (String::from("fingerprint,group\n"), Vec::new());
        for (host, group) in hosts {
            rows += &format!("{},{group}\n", host.fingerprint());
            records.push(Record::from(host.statement.clone()).to_value());
        }
        let (rows, records) = (self.lab.write("hosts.csv", rows)?, self.lab.write("records.json", list(&records))?);
        Ok(["host", "approve", &rows, "--records", &records].map(String::from).into())
    }

    pub fn create_all(&self, objects: &[Value]) -> Result<()> {
        let create = |(part, items): (usize, &[Value])| {
            let file = self.lab.write(&format!("part-{part}.json"), list(items))?;
            output(self.cluster.kubectl().args(["create", "--validate=false", "-f", &file])).map(drop)
        };
        std::thread::scope(|scope| {
            let parts = objects.chunks(objects.len().div_ceil(4)).enumerate();
            let threads = Vec::from_iter(parts.map(|part| scope.spawn(move || create(part))));
            threads.into_iter().try_for_each(|thread| thread.join().expect("kubectl does not panic"))
        })
    }
}
