//! `mount [-t TYPE] [-o OPTIONS] [SOURCE] TARGET` and `umount [-f] [-l] TARGET`

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags};

const FLAGS: [(&str, &str, MsFlags); 12] = [
    ("ro", "rw", MsFlags::MS_RDONLY),
    ("nosuid", "suid", MsFlags::MS_NOSUID),
    ("nodev", "dev", MsFlags::MS_NODEV),
    ("noexec", "exec", MsFlags::MS_NOEXEC),
    ("sync", "async", MsFlags::MS_SYNCHRONOUS),
    ("noatime", "atime", MsFlags::MS_NOATIME),
    ("nodiratime", "diratime", MsFlags::MS_NODIRATIME),
    ("relatime", "norelatime", MsFlags::MS_RELATIME),
    ("strictatime", "nostrictatime", MsFlags::MS_STRICTATIME),
    ("remount", "", MsFlags::MS_REMOUNT),
    ("bind", "", MsFlags::MS_BIND),
    ("rbind", "", MsFlags::MS_BIND.union(MsFlags::MS_REC)),
];

fn propagation(word: &str) -> Option<MsFlags> {
    let (recursive, kind) = word.strip_prefix('r').map_or((MsFlags::empty(), word), |kind| (MsFlags::MS_REC, kind));
    let kinds = [("shared", MsFlags::MS_SHARED), ("slave", MsFlags::MS_SLAVE), ("private", MsFlags::MS_PRIVATE)];
    kinds.into_iter().find(|(name, _)| *name == kind).map(|(_, flag)| flag | recursive)
}

/// One mount(2) on the target.
#[derive(Debug, PartialEq, Eq)]
struct Call<'a> {
    source: &'a str,
    kind: &'a str,
    flags: MsFlags,
    data: String,
}

fn plan<'a>(words: &[&'a str]) -> Result<(&'a str, Vec<Call<'a>>)> {
    let (mut kind, mut options, mut paths) = ("", Vec::new(), Vec::new());
    let mut words = words.iter().copied();
    while let Some(word) = words.next() {
        match word {
            "-t" => kind = words.next().context("-t needs a type")?,
            "-o" => options.extend(words.next().context("-o needs options")?.split(',')),
            "-r" => options.push("ro"),
            // Paths are never resolved here, and there is no mtab to keep.
            "--no-canonicalize" | "-c" | "-n" => {}
            "--bind" | "--rbind" => options.extend(word.strip_prefix("--")),
            _ if word.starts_with("--make-") => options.extend(word.strip_prefix("--make-")),
            _ if word.starts_with('-') => bail!("{word} is not supported"),
            _ => paths.push(word),
        }
    }
    let (mut flags, mut data, mut afterwards) = (MsFlags::empty(), Vec::new(), Vec::new());
    for option in options.into_iter().filter(|option| !["", "defaults", "_netdev", "nofail"].contains(option)) {
        match (FLAGS.iter().find(|(on, off, _)| option == *on || option == *off), propagation(option)) {
            (Some((on, _, flag)), _) => flags.set(*flag, option == *on),
            (None, Some(flag)) => afterwards.push(flag),
            (None, None) => data.push(option),
        }
    }
    let (source, target) = match paths[..] {
        [source, target] => (source, target),
        [target] if flags.contains(MsFlags::MS_REMOUNT) || !afterwards.is_empty() => ("", target),
        _ => bail!("expected a source and a target"),
    };
    // A new bind mount ignores every other flag. They take a second call.
    let new_bind = flags & (MsFlags::MS_BIND | MsFlags::MS_REMOUNT) == MsFlags::MS_BIND;
    if new_bind && !flags.difference(MsFlags::MS_BIND | MsFlags::MS_REC).is_empty() {
        afterwards.insert(0, flags.difference(MsFlags::MS_REC) | MsFlags::MS_REMOUNT);
    }
    let first = (!source.is_empty() || !flags.is_empty()).then(|| Call { source, kind, flags, data: data.join(",") });
    let rest = afterwards.into_iter().map(|flags| Call { source: "", kind: "", flags, data: String::new() });
    Ok((target, first.into_iter().chain(rest).collect()))
}

pub fn mount(words: &[&str]) -> Result<()> {
    let (target, calls) = plan(words)?;
    for Call { source, kind, flags, data } in calls {
        let is_new_nfs = kind.starts_with("nfs") && !flags.intersects(MsFlags::MS_REMOUNT | MsFlags::MS_BIND);
        let mut outcome = Err(Errno::EINVAL);
        for data in if is_new_nfs { super::nfs::attempts(source, kind, &data)? } else { vec![data] } {
            outcome = outcome.or_else(|_| nix::mount::mount(Some(source), target, Some(kind), flags, Some(&*data)));
        }
        match outcome {
            Err(Errno::ENODEV) => bail!("this image has no file system {kind}; see image.sets and image.modules"),
            outcome => outcome.context(target.to_owned())?,
        }
    }
    Ok(())
}

pub fn umount(words: &[&str]) -> Result<()> {
    let Some((target, options)) = words.split_last() else { bail!("expected a target") };
    let mut flags = MntFlags::empty();
    for option in options {
        flags |= match *option {
            "-f" => MntFlags::MNT_FORCE,
            "-l" => MntFlags::MNT_DETACH,
            _ => bail!("{option} is not supported"),
        };
    }
    match nix::mount::umount2(*target, flags) {
        // kubelet looks for these very words.
        Err(Errno::EINVAL) => bail!("{target}: not mounted."),
        result => result.context((*target).to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelets_forms_become_the_right_calls() {
        let (bind, remount, ro) = (MsFlags::MS_BIND, MsFlags::MS_REMOUNT, MsFlags::MS_RDONLY);
        for (line, expected) in [
            ("-t tmpfs -o size=5,noswap tmpfs /t", vec![("tmpfs", "tmpfs", MsFlags::empty(), "size=5,noswap")]),
            ("--no-canonicalize -o bind /proc/1/fd/2 /t", vec![("/proc/1/fd/2", "", bind, "")]),
            ("-o bind,remount,ro,nosuid /s /t", vec![("/s", "", bind | remount | ro | MsFlags::MS_NOSUID, "")]),
            ("-o ro,bind /s /t", vec![("/s", "", bind | ro, ""), ("", "", bind | remount | ro, "")]),
            ("-t ext4 -o defaults,ro,rw /dev/a /t", vec![("/dev/a", "ext4", MsFlags::empty(), "")]),
            ("--make-rshared /t", vec![("", "", MsFlags::MS_SHARED | MsFlags::MS_REC, "")]),
        ] {
            let calls =
                expected.into_iter().map(|(source, kind, flags, data)| Call { source, kind, flags, data: data.into() });
            assert_eq!(plan(&line.split(' ').collect::<Vec<_>>()).unwrap(), ("/t", calls.collect()), "{line}");
        }
        for bad in [&["/t"][..], &["-t"], &["-a"], &[]] {
            assert!(plan(bad).is_err(), "{bad:?}");
        }
    }
}
