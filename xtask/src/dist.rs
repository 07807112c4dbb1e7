//! `cargo xtask dist` and `cargo xtask image`: what a release consists of.

use std::{
    env::consts::ARCH,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::shell::{self, cargo, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A sandbox has Helm, and the binary with its links. The variables are set below.
const PACK: &str = r#"
    mkdir -p $NAME/bin
    find $KUBE_PBS_SANDBOX/bin -maxdepth 1 \( -name kube-pbs -o -lname kube-pbs \) -exec cp -P -t $NAME/bin {} +
    kube-pbs manuals $NAME/share
    mkdir -p $NAME/share/doc/kube-pbs
    (cd "$REPOSITORY" && cp -R LICENSE README.md CHANGELOG.md docs examples "$OLDPWD/$NAME/share/doc/kube-pbs")
    tar --create --gzip --sort=name --owner=0 --group=0 --mode=go=rX --file $NAME.tar.gz $NAME
    rm -r $NAME
    helm package "$REPOSITORY/charts/kube-pbs" >/dev/null
    sha256sum -- * > SHA256SUMS"#;

#[derive(clap::Args)]
pub struct Options {
    /// Name of the image, such as registry.example.org/kube-pbs:0.1.0
    #[arg(long)]
    tag: Option<String>,
}

pub fn image(options: &Options) -> Result<()> {
    println!("{}", build_image(options, &shell::target_directory()?)?.display());
    Ok(())
}

pub fn everything(options: &Options) -> Result<()> {
    let directory = shell::target_directory()?.join("dist");
    if directory.exists() {
        fs::remove_dir_all(&directory)?;
    }
    fs::create_dir(&directory)?;
    build_image(options, &directory)?;
    run(Command::new(shell::binary("release")?)
        .args(["sandbox", "--nodes=1", "--", "sh", "-ec", PACK])
        .current_dir(&directory)
        .env("REPOSITORY", shell::repository())
        .env("NAME", format!("kube-pbs-{VERSION}-{ARCH}-linux")))?;
    println!("{}", directory.display());
    Ok(())
}

fn build_image(options: &Options, directory: &Path) -> Result<PathBuf> {
    run(&mut cargo(&["build", "--release", "--locked"]))?;
    let archive = directory.join(format!("kube-pbs-{VERSION}-{ARCH}-image.tar"));
    run(Command::new(shell::binary("release")?)
        .arg("image")
        .args(options.tag.iter().map(|tag| format!("--tag={tag}")))
        .arg(&archive))?;
    Ok(archive)
}
