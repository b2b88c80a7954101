//! Tries work again after a failure, and shows why it has failed.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;

use crate::model::status;

const RETRY: Duration = Duration::from_secs(5);

/// Repeats a step until it succeeds.
pub fn retry<T>(component: &'static str, mut step: impl FnMut() -> Result<T>) -> T {
    loop {
        match step() {
            Ok(value) => {
                status::clear(component);
                return value;
            }
            Err(error) => status::problem(component, format!("{error:#}")),
        }
        std::thread::sleep(RETRY);
    }
}

/// Starts a task again whenever it fails.
pub async fn supervise(component: &'static str, run: impl AsyncFn() -> Result<Infallible>) -> Infallible {
    loop {
        let mut running = Box::pin(run());
        let Err(error) = match tokio::time::timeout(2 * RETRY, &mut running).await {
            Ok(failed) => failed,
            Err(_) => {
                status::recovered(component);
                running.await
            }
        };
        status::failed(component, format!("{error:#}"));
        tokio::time::sleep(RETRY).await;
    }
}
