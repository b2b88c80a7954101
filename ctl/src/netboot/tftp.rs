//! The TFTP side, which only reads.

use std::io::Sink;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_tftp::packet::Error;
use async_tftp::server::{Handler, TftpServerBuilder};
use futures_util::io::AllowStdIo;
use socket2::Socket;

use super::Site;
use super::folder::Transfer;

/// What fits in one Ethernet frame on IPv6 too. Firmware handles fragments badly.
const MAX_BLOCK: u16 = 1428;
const MAX_WINDOW: u16 = 16;
/// With HTTP's, for each transfer holds the site.
const MAX_TRANSFERS: usize = 4096;

struct Files(Arc<Site>);

impl Handler for Files {
    type Reader = AllowStdIo<Transfer>;
    type Writer = AllowStdIo<Sink>;

    async fn read_req_open(&mut self, from: &SocketAddr, path: &Path) -> Result<(Self::Reader, Option<u64>), Error> {
        if Arc::strong_count(&self.0) > MAX_TRANSFERS {
            return Err(Error::Msg("the server is busy".into()));
        }

        let transfer = Transfer::open(&self.0, &path.to_string_lossy(), from.ip()).map_err(|_| Error::FileNotFound)?;
        let size = transfer.size;
        Ok((AllowStdIo::new(transfer), Some(size)))
    }

    async fn write_req_open(&mut self, _: &SocketAddr, _: &Path, _: Option<u64>) -> Result<Self::Writer, Error> {
        Err(Error::PermissionDenied)
    }
}

pub async fn serve(socket: Socket, site: Arc<Site>) -> Result<()> {
    let server = TftpServerBuilder::with_handler(Files(site)).std_socket(socket.into())?;
    let server = server.block_size_limit(MAX_BLOCK).window_size_limit(MAX_WINDOW);
    let server = server.timeout(Duration::from_secs(1)).ignore_client_timeout().max_send_retries(15);
    server.build().await?.serve().await.context("TFTP")
}
