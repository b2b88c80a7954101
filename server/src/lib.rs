//! The enrolment service, and everything else that Billet does with a Kubernetes API.

pub mod client;
mod controllers;
pub mod crds;
pub mod operator;
pub mod rules;
pub mod serve;

/// The present, in Unix seconds.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Serves hosts, and runs the controllers while this replica leads, until `stop`.
pub async fn run_until(server: serve::Server, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
    let service = server.service();
    let election = controllers::Election::new(&service.cluster, &service.view)?;
    tokio::select! {
        () = server.run() => {}
        () = election.run() => {}
        () = stop => {}
    }
    election.resign().await;
    Ok(())
}
