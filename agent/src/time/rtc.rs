//! The clock that runs on while the machine is off.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::libc;

// `struct rtc_time` is the first nine numbers of a `struct tm`.
nix::ioctl_write_ptr_bad!(set_time, nix::request_code_write!(b'p', 0x0a, 36), libc::tm);

/// Gives it the system's time, if the machine has one. The kernel does that by itself only while NTP is followed.
pub fn write() {
    let Ok(device) = File::open("/dev/rtc0") else { return };
    // SAFETY: `tm` is numbers and one pointer, for which zeros are valid, and both calls are given it whole.
    let outcome = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::gmtime_r(&billet_sys::now().cast_signed(), &mut time);
        set_time(device.as_raw_fd(), &time)
    };
    if let Err(error) = outcome {
        tracing::warn!("cannot set the hardware clock: {error}");
    }
}
