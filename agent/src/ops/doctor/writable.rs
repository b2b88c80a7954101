//! Finds out whether a file system still takes writes.
//!
//! Only a write shows it: after an error, ext4 refuses them, but newer kernels go on listing it as writable.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::Mutex;

const DEADLINE: Duration = Duration::from_secs(8);

/// Makes and removes an empty file in `folder`. The error gives the cause.
pub async fn check(folder: PathBuf) -> Result<(), String> {
    // A disk that hangs holds on to one thread, and not to one for each check.
    static TURN: LazyLock<Arc<Mutex<()>>> = LazyLock::new(Arc::default);
    let write = async {
        let turn = TURN.clone().lock_owned().await;
        let work = move || {
            let _turn = turn;
            let path = folder.join("write-check");
            fs::write(&path, "")?;
            fs::remove_file(path)
        };
        tokio::task::spawn_blocking(work).await?
    };
    match tokio::time::timeout(DEADLINE, write).await {
        Ok(written) => written.map_err(|error| error.to_string()),
        Err(_) => Err(format!("the disk does not answer within {} s", DEADLINE.as_secs())),
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn only_a_folder_that_takes_a_file_passes_and_nothing_is_left_in_it() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(super::check(folder.path().into()).await, Ok(()));
        assert!(billet_sys::files::names(folder.path()).is_empty());
        assert!(super::check(folder.path().join("gone")).await.unwrap_err().contains("No such file"));
    }
}
