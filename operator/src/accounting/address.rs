//! A PostgreSQL URL, and TLS as its `sslmode` says. No error repeats the URL, which holds a password.

use std::{net::IpAddr, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::tls::BoxError;

const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Address {
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

impl Address {
    /// `authority` is PEM, and takes the place of libpq's `sslrootcert`.
    pub fn read(url: &str, authority: Option<&str>) -> Result<Self, BoxError> {
        // A Secret made from a file often has a byte-order mark or a line end.
        let url = url.trim_start_matches('\u{feff}').trim();
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err("its URL must look like postgresql://USER:PASSWORD@HOST/DATABASE".into());
        }
        // The client library knows only the modes that verify nothing.
        let (base, query) = url.rsplit_once('?').unwrap_or((url, ""));
        let (modes, others): (Vec<_>, Vec<_>) =
            query.split('&').partition(|pair| pair.starts_with("sslmode="));
        let mut config: Config = format!("{base}?{}", others.join("&")).parse()?;
        if config.get_user().is_none() {
            return Err("its URL must name a user".into());
        }
        let default = match (is_local(&config), authority) {
            (false, _) => "verify-full",
            (true, Some(_)) => "verify-ca",
            (true, None) => "prefer",
        };
        let mode = modes.last().map_or(default, |pair| &pair["sslmode=".len()..]);
        let (ssl_mode, verifier) = Verifier::of(mode, authority)?;
        config.ssl_mode(ssl_mode).keepalives_idle(KEEPALIVE);

        let tls = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

/// Whether the password stays on this machine, whichever of the hosts answers.
fn is_local(config: &Config) -> bool {
    let is_here = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        }
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(is_here) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but serves all our TLS")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn roots(authority: Option<&str>) -> Result<RootCertStore, BoxError> {
    let Some(pem) = authority else {
        return Ok(RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() });
    };
    let mut roots = RootCertStore::empty();
    let pem = pem.trim_start_matches('\u{feff}').as_bytes();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    if roots.is_empty() { Err("its authority is no PEM certificate".into()) } else { Ok(roots) }
}

/// rustls has no stock verifier for libpq's modes short of `verify-full`.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn of(mode: &str, authority: Option<&str>) -> Result<(SslMode, Self), BoxError> {
        let (ssl_mode, checks_issuer, checks_name) = match mode {
            "disable" => (SslMode::Disable, false, false),
            "allow" | "prefer" => (SslMode::Prefer, authority.is_some(), false),
            "require" => (SslMode::Require, authority.is_some(), false),
            "verify-ca" if authority.is_some() => (SslMode::Require, true, false),
            "verify-ca" => return Err("sslmode=verify-ca needs the authority's certificate".into()),
            "verify-full" => (SslMode::Require, true, true),
            _ => {
                return Err(
                    "sslmode must be disable, prefer, require, verify-ca or verify-full".into()
                );
            }
        };
        let roots = checks_issuer.then(|| roots(authority)).transpose()?;
        let algorithms = provider().signature_verification_algorithms;
        Ok((ssl_mode, Self { roots, checks_name, algorithms }))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let own = ParsedCertificate::try_from(own)?;
            verify_server_cert_signed_by_trust_anchor(
                &own,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if self.checks_name {
                verify_server_name(&own, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_people_save_it() {
        let url =
            "\u{feff}postgresql://pbs:p%40ss@db:5433/a?sslmode=verify-full&application_name=x\r\n";
        let config = Address::read(url, None).unwrap().config;
        assert_eq!((config.get_dbname(), config.get_ports()), (Some("a"), &[5433][..]));
        assert_eq!(config.get_password(), Some(&b"p@ss"[..]));
        assert_eq!(config.get_application_name(), Some("x"));
        assert_eq!(config.get_ssl_mode(), SslMode::Require);
    }

    #[test]
    fn only_a_local_server_goes_unverified_by_default() {
        for (place, mode) in [
            ("db/a", SslMode::Require),
            ("localhost,db/a", SslMode::Require),
            ("localhost/a?hostaddr=192.0.2.1", SslMode::Require),
            ("db/a?sslmode=prefer", SslMode::Prefer),
            ("localhost/a", SslMode::Prefer),
            ("[::1]/a", SslMode::Prefer),
            ("%2Frun%2Fpostgresql/a", SslMode::Prefer),
        ] {
            let config = Address::read(&format!("postgres://pbs@{place}"), None).unwrap().config;
            assert_eq!((config.get_dbname(), config.get_ssl_mode()), (Some("a"), mode), "{place}");
        }
    }

    #[test]
    fn each_mode_checks_what_libpq_does() {
        let certificate = || rcgen::generate_simple_self_signed(["db".to_owned()]).unwrap().cert;
        let (own, other) = (certificate(), certificate());
        let (own_pem, other_pem) = (own.pem(), other.pem());
        for (mode, authority, host, is_accepted) in [
            ("require", None, "elsewhere", true),
            ("require", Some(&other_pem), "db", false),
            ("verify-ca", Some(&own_pem), "elsewhere", true),
            ("verify-ca", Some(&other_pem), "db", false),
            ("verify-full", Some(&own_pem), "db", true),
            ("verify-full", Some(&own_pem), "elsewhere", false),
            ("verify-full", None, "db", false),
        ] {
            let (_, verifier) = Verifier::of(mode, authority.map(String::as_str)).unwrap();
            let name = host.try_into().unwrap();
            let verdict = verifier.verify_server_cert(own.der(), &[], &name, &[], UnixTime::now());
            assert_eq!(verdict.is_ok(), is_accepted, "{mode} {host}");
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for (url, words) in [
            ("mysql://pbs:hunter2@db/a", "must look like"),
            ("postgres://db/a?password=hunter2", "must name a user"),
            ("postgres://pbs:hunter2@db/a?sslmode=yes", "sslmode must be"),
            ("postgres://pbs:hunter2@db/a?sslmode=verify-ca", "needs the authority"),
            ("postgres://pbs:hunter2@db/a?sslrootcert=/x", "sslrootcert"),
        ] {
            let error = Address::read(url, None).err().unwrap();
            let error = pbs_protocol::causes(error.as_ref());
            assert!(error.contains(words) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
