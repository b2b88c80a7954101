//! Sets `linux_commands` where the feature is on and the target can have them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(linux_commands)");
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux");
    if is_linux && std::env::var_os("CARGO_FEATURE_LINUX").is_some() {
        println!("cargo::rustc-cfg=linux_commands");
    }
}
