//! A PostgreSQL server on loopback that takes only TLS and a password.

use std::{
    fs::{self, Permissions},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use crate::harness::{eventually, run};

pub struct Postgres {
    programs: PathBuf,
    directory: TempDir,
    port: u16,
    pub certificate: String,
}

impl Postgres {
    pub fn start() -> Self {
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        // Below the ports that the kernel hands out, so that nothing takes it during an outage.
        let mut ports = 20_000 + (std::process::id() % 10_000) as u16..32_768;
        let server = Self {
            programs: pbs_sandbox::postgresql().unwrap(),
            directory: tempfile::tempdir().unwrap(),
            port: ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap(),
            certificate: identity.cert.pem(),
        };
        let write = |name: &str, text: &str| {
            let path = server.directory.path().join(name);
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        };
        write("password", "s@cret");
        server.succeed("initdb", "-D data -U pbs -E UTF8 --locale=C --no-sync --pwfile=password");
        write("data/server.crt", &server.certificate);
        write("data/server.key", &identity.signing_key.serialize_pem());
        write("data/pg_hba.conf", "hostssl all all 127.0.0.1/32 scram-sha-256\n");
        let settings = "listen_addresses='127.0.0.1'\nunix_socket_directories=''\nssl=on\n";
        write("data/postgresql.auto.conf", &format!("{settings}port={}\n", server.port));
        server.resume();
        server
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        // PostgreSQL will not run as root, and no other user may be able to read root's cache.
        let mut command = Command::new("env");
        if rustix::process::geteuid().is_root() {
            command.args(["unshare", "--user", "--map-user=65534", "--map-group=65534"]);
        }
        command.arg(self.programs.join(program)).args(arguments.split_whitespace());
        command.current_dir(&self.directory);
        command
    }

    #[track_caller]
    fn succeed(&self, program: &str, arguments: &str) {
        let ran = run(&mut self.command(program, arguments));
        let log = fs::read_to_string(self.directory.path().join("log"));
        assert_eq!(ran.code, 0, "{program} {arguments}\n{ran:#?}\n{log:?}");
    }

    pub fn resume(&self) {
        self.succeed("pg_ctl", "-D data -l log --wait --timeout=120 start");
    }

    pub fn crash(&self) {
        self.succeed("pg_ctl", "-D data --mode=immediate stop");
    }

    pub fn url(&self, ssl_mode: &str) -> String {
        format!("postgresql://pbs:s%40cret@localhost:{}/postgres?sslmode={ssl_mode}", self.port)
    }

    /// Waits until the query's rows, with `|` between their columns, are these.
    #[track_caller]
    pub fn await_rows(&self, query: &str, rows: &str) {
        eventually(|| {
            let mut psql = self.command("psql", "--no-psqlrc --no-align --tuples-only");
            let ran = run(psql.args([&self.url("require"), "--command", query]));
            let is_right = ran.code == 0 && ran.stdout == rows;
            is_right
                .then_some(())
                .ok_or(format!("{query}\nwanted\n{rows}\ngot\n{}{}", ran.stdout, ran.stderr))
        });
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        run(&mut self.command("pg_ctl", "-D data --mode=immediate stop"));
    }
}
