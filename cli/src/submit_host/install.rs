//! Putting the submit-only agent on this host, and taking it off again.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::{self, Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use pbs_protocol::{CREDENTIAL_FILE, DEFAULT_SOCKET, SUBMIT_HOST_STATE_DIR, SubmitHostCredential};
use pbs_supervisor::{at, line, replace_privately};

const UNIT: &str = "kube-pbs-submit-host.service";
const UNITS: &str = "/etc/systemd/system";
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Places {
    /// Directory for the credential and this program
    #[arg(long, default_value = SUBMIT_HOST_STATE_DIR)]
    state_dir: PathBuf,
    /// Directory in which the commands are linked
    #[arg(long, default_value = "/usr/local/bin")]
    link_dir: PathBuf,
    /// Socket for the PBS commands
    #[arg(long, default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Leave systemd alone; the agent is started some other way
    #[arg(long)]
    no_service: bool,
}

fn systemctl(args: &[&str]) -> io::Result<()> {
    match Command::new("systemctl").args(args).status()? {
        status if status.success() => Ok(()),
        status => {
            Err(io::Error::other(format!("systemctl {} ended with {status}", args.join(" "))))
        }
    }
}

impl Places {
    fn credential(&self) -> PathBuf {
        self.state_dir.join(CREDENTIAL_FILE)
    }

    fn uses_systemd(&self) -> bool {
        !self.no_service && Path::new("/run/systemd/system").exists()
    }

    /// Fails, before there is a credential to lose, if this host cannot take one.
    pub fn prepare(&self) -> io::Result<()> {
        if !self.credential().exists() {
            if UnixStream::connect(&self.socket).is_ok() {
                return Err(io::Error::other(format!(
                    "an agent already serves {}; to make a node a submit host, list it in the PbsServer's submitHosts",
                    self.socket.display()
                )));
            }
            // `leave` removes all of it.
            if fs::read_dir(&self.state_dir).is_ok_and(|mut entries| entries.next().is_some()) {
                let directory = self.state_dir.display();
                return Err(io::Error::other(format!(
                    "{directory} is not empty; name another with --state-dir"
                )));
            }
        }
        let made = fs::create_dir_all(&self.state_dir)
            .and_then(|()| fs::set_permissions(&self.state_dir, Permissions::from_mode(0o711)));
        at(&self.state_dir, made)
    }

    /// Returns what to tell the administrator.
    pub async fn install(&self, credential: &SubmitHostCredential) -> io::Result<String> {
        pbs_supervisor::require_static_binary()?;
        replace_privately(&self.credential(), &line(credential))?;
        // The agent links the commands when it starts.
        let program = self.state_dir.join("agent");
        replace_privately(&program, &fs::read("/proc/self/exe")?)?;
        fs::set_permissions(&program, Permissions::from_mode(0o700))?;
        let text = |path| path::absolute(path).map(|path| path.display().to_string());
        let words = [
            text(&program)?,
            "submit-agent".to_owned(),
            format!("--state-dir={}", text(&self.state_dir)?),
            format!("--link-dir={}", text(&self.link_dir)?),
            format!("--socket={}", text(&self.socket)?),
        ];
        let host = &credential.host;
        if !self.uses_systemd() {
            let command =
                shlex::try_join(words.iter().map(String::as_str)).map_err(io::Error::other)?;
            return Ok(format!(
                "{host} is a submit host while this runs as root; have it started at boot:\n{command}\n"
            ));
        }
        let (unit_file, token) = (Path::new(UNITS).join(UNIT), self.state_dir.join("token"));
        at(&unit_file, fs::write(&unit_file, unit(&words)))?;
        let _ = fs::remove_file(&token);
        for args in [&["daemon-reload"][..], &["enable", "--quiet", UNIT], &["restart", UNIT]] {
            systemctl(args)?;
        }
        // The agent writes its token for the operator once the API server has taken the credential.
        let since = Instant::now();
        while !token.exists() {
            if since.elapsed() > START_TIMEOUT {
                let server = &credential.server;
                return Err(io::Error::other(format!(
                    "the agent has not got through to {server}; see `journalctl -u {UNIT}`"
                )));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(format!("{host} is a submit host. Its users can run qsub now.\n"))
    }

    pub fn uninstall(&self) -> io::Result<String> {
        // Guards against a mistyped directory, since all of it is about to go.
        let credential: SubmitHostCredential =
            serde_json::from_slice(&at(&self.credential(), fs::read(self.credential()))?)?;
        let unit_file = Path::new(UNITS).join(UNIT);
        if self.uses_systemd() && unit_file.exists() {
            systemctl(&["disable", "--quiet", "--now", UNIT])?;
            at(&unit_file, fs::remove_file(&unit_file))?;
        }
        let lock = fs::File::open(&self.state_dir)?;
        lock.try_lock()
            .map_err(|_| io::Error::other("the agent is still running here; stop it first"))?;
        let state_dir = path::absolute(&self.state_dir)?;
        let links =
            fs::read_dir(&self.link_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for link in
            links.filter(|link| fs::read_link(link).is_ok_and(|to| to.starts_with(&state_dir)))
        {
            at(&link, fs::remove_file(&link))?;
        }
        if UnixStream::connect(&self.socket)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            at(&self.socket, fs::remove_file(&self.socket))?;
        }
        at(&state_dir, fs::remove_dir_all(&state_dir))?;
        Ok(format!(
            "Removed. To end the credential too: kube-pbs submit-host revoke {}\n",
            credential.host
        ))
    }
}

fn unit(words: &[String]) -> String {
    // systemd reads C's escapes within quotes, and expands these two signs everywhere.
    let quoted =
        words.iter().map(|word| Into::<serde_json::Value>::into(word.as_str()).to_string());
    let command = quoted.collect::<Vec<_>>().join(" ").replace('%', "%%").replace('$', "$$");
    format!(
        "[Unit]\nDescription=kube-pbs submit host\nWants=network-online.target\nAfter=network-online.target\n\n\
         [Service]\nExecStart={command}\nRestart=always\nRestartSec=2\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    )
}
