//! The serving certificate for those who bring none.

use std::fs::Permissions;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use tempfile::NamedTempFile;

/// A finished file beside `path` that only its owner can read.
fn staged(path: &Path, content: &[u8]) -> std::io::Result<NamedTempFile> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    Ok(file)
}

/// Replaces `path` at once with a file of mode 0600.
pub fn write_private(path: &Path, content: &[u8]) -> anyhow::Result<()> {
    let write = || anyhow::Ok(staged(path, content)?.persist(path)?);
    write()
        .map(drop)
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Puts the certificates, without their key, where clients that run as other users can read them.
fn publish(path: &Path, pem: &[u8]) -> std::io::Result<()> {
    let start = memchr::memmem::find(pem, b"-----BEGIN CERTIFICATE-----");
    let file = staged(path, &pem[start.unwrap_or(pem.len())..])?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}

/// A key, a certificate for loopback and `ip`, and its CA, in PEM. They are kept in `folder`, so
/// that clients go on trusting a restarted proxy.
pub(super) fn load_or_create(folder: Option<PathBuf>, ip: IpAddr) -> anyhow::Result<Vec<u8>> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let state = state.filter(|it| it.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let folder = folder.unwrap_or_else(|| state.unwrap_or_default().join("kubeveil"));
    let path = folder.join(format!("serving-{ip}.pem"));
    let pem = kept_or_new(&path, ip)?;
    let public = path.with_extension("crt");
    if let Err(error) = publish(&public, &pem) {
        tracing::warn!("cannot write {}: {error}", public.display());
    }
    Ok(pem)
}

fn kept_or_new(path: &Path, ip: IpAddr) -> anyhow::Result<Vec<u8>> {
    if let Ok(kept) = std::fs::read(path) {
        return Ok(kept);
    }
    let pem = generate(ip)?.into_bytes();
    // Of two proxies that start together, both use what the first one kept.
    let kept = staged(path, &pem).and_then(|file| {
        let _ = file.persist_noclobber(path);
        std::fs::read(path)
    });
    Ok(kept.unwrap_or_else(|error| {
        let path = path.display();
        tracing::warn!(
            "the certificate will not outlive this run; {path}: {error}; see --cert-dir"
        );
        pem
    }))
}

fn generate(ip: IpAddr) -> Result<String, rcgen::Error> {
    let mut ca = CertificateParams::default();
    ca.distinguished_name
        .push(DnType::CommonName, "kubeveil CA");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    // Its key is dropped here, so trusting this CA trusts one certificate.
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

    let names = ["localhost", "127.0.0.1", "::1", &ip.to_string()].map(str::to_owned);
    let mut serving = CertificateParams::new(names)?;
    serving
        .distinguished_name
        .push(DnType::CommonName, "kubeveil");
    serving.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    serving.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let certificate = serving.signed_by(&key, &ca)?;
    Ok([key.serialize_pem(), certificate.pem(), ca.pem()].concat())
}
