//! A component's nftables tables, which are loaded on another thread than the component's.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_sys::nft::{Loader, Tables};

/// How soon tables are put back that somebody has removed.
const RECHECK: Duration = Duration::from_secs(60);

/// With the time of the last load.
pub struct Ruleset(Arc<Mutex<(Loader, Instant)>>);

impl Ruleset {
    pub fn new(name: &'static str) -> Self {
        Self(Arc::new(Mutex::new((Loader::new(name), Instant::now()))))
    }

    /// `make` is called in turn with any other load, so that an earlier view cannot overwrite a later one.
    pub async fn load_with<T: Send + 'static>(
        &self,
        make: impl FnOnce() -> Result<(Tables, T)> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        let work = move || {
            let (loader, loaded_at) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
            let (tables, outcome) = make()?;
            if !loader.has(&tables) || loaded_at.elapsed() >= RECHECK {
                loader.load(tables)?;
                *loaded_at = Instant::now();
            }
            Ok(outcome)
        };
        tokio::task::spawn_blocking(work).await?
    }

    pub async fn load(&self, tables: Tables) -> Result<()> {
        self.load_with(|| Ok((tables, ()))).await
    }

    /// Whether the kernel is known to have none of them.
    pub fn is_empty(&self) -> bool {
        self.0.try_lock().is_ok_and(|held| held.0.is_empty())
    }

    /// Returns when the tables should be loaded again though nothing has changed. With none, that is never.
    pub async fn due(&self) {
        if self.is_empty() {
            return std::future::pending().await;
        }
        tokio::time::sleep(RECHECK).await;
    }
}
