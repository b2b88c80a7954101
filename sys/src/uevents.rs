//! The kernel's messages about devices that come, change and go.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

pub struct Uevents(OwnedFd);

pub struct Uevent(String);

impl Uevents {
    pub fn subscribe() -> nix::Result<Self> {
        let protocol = SockProtocol::NetlinkKObjectUEvent;
        let events = socket::socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
        // As much as udev asks for. It is only a limit, and without it a rescan makes up for what is lost.
        let _ = socket::setsockopt(&events, socket::sockopt::RcvBufForce, &(128 << 20));
        socket::bind(events.as_raw_fd(), &NetlinkAddr::new(0, 1))?;
        Ok(Self(events))
    }

    /// Whether none comes for so many milliseconds.
    pub fn stays_quiet(&self, milliseconds: u16) -> bool {
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(0)
    }

    /// Waits for one. `None` means that some were lost.
    pub fn receive(&self) -> nix::Result<Option<Uevent>> {
        let mut buffer = [0; 8192];
        loop {
            match socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                Ok(length) => {
                    return Ok(Some(Uevent(String::from_utf8_lossy(buffer.get(..length).unwrap_or_default()).into())));
                }
                Err(Errno::ENOBUFS) => return Ok(None),
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl AsFd for Uevents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Uevent {
    /// Empty if it has no such field.
    pub fn field(&self, name: &str) -> &str {
        self.0.split('\0').find_map(|field| field.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    }
}
