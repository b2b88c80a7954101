//! What labs are built from. It is all fetched beforehand, because a lab cannot reach out.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_qemu::control_plane::Programs;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// How the names of the inputs that labs run begin.
const TOOLS: [&str; 15] = [
    "busybox",
    "chrony",
    "cni-plugins",
    "docker-registry",
    "etcd",
    "gcc",
    "iptables",
    "ipxe",
    "kea",
    "kubernetes",
    "lib",
    "networkd",
    "nftables",
    "radvd",
    "tinyproxy",
];

#[derive(Clone)]
pub struct Kit {
    /// Cargo's folder, where `cargo xtask` leaves what some scenarios need.
    pub target: PathBuf,
    /// Where labs have their folders.
    pub labs: PathBuf,
    pub cache: PathBuf,
    pub billet: PathBuf,
    pub agent: PathBuf,
    pub tools: Unpacked,
    /// Whether scenarios cut the power as often as they can, and not only at a sample of places.
    pub soaks: bool,
    /// Whether a site's machines run as containers.
    pub has_containers: bool,
    /// What `--input` gives for arm64.
    pub inputs: Vec<String>,
}

impl Kit {
    fn target() -> Result<PathBuf> {
        Ok(env::current_exe()?.ancestors().nth(2).context("cannot find the target folder")?.into())
    }

    pub fn labs() -> Result<PathBuf> {
        Ok(std::path::absolute(env::var_os("BILLET_LABS").map_or(Self::target()?.join("labs"), PathBuf::from))?)
    }

    pub fn prepare() -> Result<Self> {
        billet_qemu::prepare()?;
        // Simulated hosts keep a connection each.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let agent = env::var_os("BILLET_AGENT").context("BILLET_AGENT is not set; run this through `cargo xtask`")?;
        let program = env::current_exe()?;
        let (target, labs) = (Self::target()?, Self::labs()?);
        let mut inputs = Inputs::pinned(&Options::default())?;
        let kit = Self {
            target,
            labs,
            cache: inputs.cache().into(),
            billet: program.with_file_name("billet"),
            agent: agent.into(),
            soaks: false,
            has_containers: false,
            inputs: Vec::new(),
            tools: inputs.tools(&TOOLS.map(|prefix| inputs.named(prefix)).concat())?,
        };
        // This fills the cache, from which each lab then builds its own image in seconds.
        let status = Command::new(&kit.billet).args(["image", "--prepare"]).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "the image cannot be built");
        Ok(kit)
    }

    /// The same with the programs of the last release, which `cargo xtask` builds for the scenario that needs them.
    pub fn released(&self) -> Self {
        let folder = self.target.join("released");
        Self { billet: folder.join("billet"), agent: folder.join("billet-agent"), ..self.clone() }
    }

    /// Fetches a Debian package that a scenario adds to its image.
    pub fn fetch_package(&self, package: &str) -> Result<()> {
        let mut billet = Command::new(&self.billet);
        let mut child = billet.args(["image", "--prepare", "--config", "-"]).stdin(Stdio::piped()).spawn()?;
        write!(child.stdin.take().context("no pipe")?, "version = 1\nimage.packages = ['{package}']")?;
        ensure!(child.wait()?.success(), "cannot fetch the package {package}");
        Ok(())
    }

    /// Debian packages that only one scenario runs, each as `site-NAME`. The first call must be outside a lab.
    pub fn packages(&self, packages: &[&str]) -> Result<Unpacked> {
        let mut inputs = Inputs::pinned(&Options::default())?;
        packages.iter().try_for_each(|name| inputs.add_debian(name).map(drop))?;
        inputs.tools(&[inputs.named("lib"), inputs.named("site-")].concat())
    }

    /// Where a scenario leaves a picture for the manual.
    pub fn picture(&self, name: &str) -> Result<PathBuf> {
        std::fs::create_dir_all(self.labs.join("pictures"))?;
        Ok(self.labs.join("pictures").join(name))
    }

    /// `billet image` for the disk image.
    pub fn image_command(&self, out: &Path) -> Command {
        let mut command = self.build_command(out);
        command.arg("--format=disk");
        command
    }

    /// `billet image`, from the cache alone.
    pub fn build_command(&self, out: &Path) -> Command {
        let mut command = Command::new(&self.billet);
        command.args(["image", "--offline", "--out"]).arg(out).env("BILLET_AGENT", &self.agent);
        command
    }

    /// Fills the cache for images that are built with these arguments.
    pub fn fetch_for(&self, arguments: &[&str]) -> Result<()> {
        let status = Command::new(&self.billet).args(["image", "--prepare"]).args(arguments).status()?;
        ensure!(status.success(), "an image with {arguments:?} cannot be built");
        Ok(())
    }

    /// The folder of the control plane of another version. The first call must be outside a lab, and not `offline`.
    pub fn servers(&self, version: &str, offline: bool) -> Result<PathBuf> {
        let mut inputs = Inputs::pinned(&Options { offline, ..Options::default() })?;
        inputs.follow("kubernetes-server", version)?;
        Ok(inputs.tools(&["kubernetes-server".into()])?.path("kubernetes-server").join("bin"))
    }

    /// Of the pinned version, unless another is given.
    pub fn control_plane(&self, version: Option<&str>) -> Result<Programs> {
        billet_lab::tools::control_plane(&self.tools, version.map(|version| self.servers(version, true)).transpose()?)
    }
}
