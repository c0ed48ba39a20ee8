//! A cluster's certificate authority.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use tenure::model::random_bytes;
use tenure::{Error, Result};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

use crate::server::access::NODE_UNIT;
use crate::wire::tls::Contents;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// The life of a CA, and so the most that any certificate can have.
pub const AUTHORITY_DAYS: u32 = 20 * 365;
/// Certificates start this much in the past, for machines whose clocks are behind.
const BACKDATING: Duration = Duration::from_secs(60 * 60);

pub struct Authority {
    /// The CAs to trust, as PEM.
    pub bundle: String,
    issuer: Issuer<'static, KeyPair>,
    der: Vec<u8>,
    expires: SystemTime,
}

/// Whom a certificate is for.
pub struct Subject {
    pub common_name: String,
    /// A node's names and addresses. A client has none.
    pub hosts: Vec<String>,
}

impl Subject {
    /// Its common name is `name` and a random part. A name that is used again then revives no
    /// certificate that was withdrawn.
    pub fn new(name: &str, hosts: Vec<String>) -> Self {
        let random = u128::from_be_bytes(random_bytes()) as u32;
        // X.509 allows a common name 64 characters.
        Self { common_name: format!("{name:.55}-{random:08x}"), hosts }
    }
}

/// A certificate and its key, as PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

fn failed(cause: rcgen::Error) -> Error {
    Error::invalid(format!("cannot make a certificate: {cause}"))
}

fn parse<'a>(der: &'a [u8], path: &Path) -> Result<X509Certificate<'a>> {
    let parsed = x509_parser::parse_x509_certificate(der);
    Ok(parsed.map_err(|cause| Error::invalid(format!("cannot read {path:?}: {cause}")))?.1)
}

fn params(subject: &Subject, expires: SystemTime) -> Result<CertificateParams> {
    let date = |time: SystemTime| {
        rcgen::date_time_ymd(1970, 1, 1)
            + time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    };
    let mut params = CertificateParams::new(subject.hosts.clone()).map_err(failed)?;
    params.distinguished_name = DistinguishedName::new();
    if !subject.hosts.is_empty() {
        params.distinguished_name.push(DnType::OrganizationalUnitName, NODE_UNIT);
    }
    params.distinguished_name.push(DnType::CommonName, subject.common_name.as_str());
    (params.not_before, params.not_after) = (date(SystemTime::now() - BACKDATING), date(expires));
    // By default it would follow from the key, which a renewal keeps.
    params.serial_number = Some(random_bytes().to_vec().into());
    Ok(params)
}

impl Authority {
    /// A new one, and its key as PEM.
    pub fn new() -> Result<(Self, String)> {
        let expires = SystemTime::now() + DAY * AUTHORITY_DAYS;
        let mut params = params(&Subject::new("tenure-ca", Vec::new()), expires)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate().map_err(failed)?;
        let (certificate, key_pem) =
            (params.self_signed(&key).map_err(failed)?, key.serialize_pem());
        let (bundle, der) = (certificate.pem(), certificate.der().to_vec());
        Ok((Self { bundle, issuer: Issuer::new(params, key), der, expires }, key_pem))
    }

    /// The one whose key is in `key`, and whose certificate is the first in `bundle`.
    pub fn open(bundle: &Path, key: &Path) -> Result<Self> {
        let (bundle, key) = (Contents::read(bundle)?, Contents::read(key)?);
        let der = bundle.with_key(&key)?.cert[0].clone();
        let seconds = parse(&der, &bundle.path)?.validity().not_after.timestamp();
        let expires = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0));
        if expires < SystemTime::now() {
            return Err(Error::invalid(format!("the CA in {:?} has expired", bundle.path)));
        }
        let key = KeyPair::from_pem(&String::from_utf8_lossy(&key.bytes)).map_err(failed)?;
        let issuer = Issuer::from_ca_cert_der(&der, key).map_err(failed)?;
        let bundle = String::from_utf8_lossy(&bundle.bytes).into();
        Ok(Self { bundle, issuer, der: der.to_vec(), expires })
    }

    /// When a certificate that is issued now for `days` expires.
    pub fn expiry(&self, days: u32) -> SystemTime {
        self.expires.min(SystemTime::now() + DAY * days)
    }

    /// A certificate with a new key.
    pub fn issue(&self, subject: &Subject, days: u32) -> Result<Issued> {
        let key = KeyPair::generate().map_err(failed)?;
        Ok(Issued { certificate: self.sign(subject, &key, days)?, key: key.serialize_pem() })
    }

    /// The certificate in `path` again, for the same key, so that one file is all that changes.
    pub fn renew(&self, path: &Path, days: u32) -> Result<String> {
        let chain = Contents::read(path)?.certificates()?;
        let (old, own) = (parse(&chain[0], path)?, parse(&self.der, Path::new("the CA"))?);
        let common_name = old.subject().iter_common_name().find_map(|name| name.as_str().ok());
        let is_ours = old.verify_signature(Some(own.public_key())).is_ok() && !old.is_ca();
        let Some(common_name) = common_name.filter(|_| is_ours) else {
            return Err(Error::invalid(format!(
                "{path:?} is not a node's or client's certificate from this CA"
            )));
        };
        // A client's certificate that names hosts must not come back as a node's.
        let is_node =
            old.subject().iter_organizational_unit().any(|it| it.as_str().ok() == Some(NODE_UNIT));
        let names = old.subject_alternative_name().ok().flatten().filter(|_| is_node);
        let hosts = names.iter().flat_map(|names| &names.value.general_names).filter_map(host);
        let subject = Subject { common_name: common_name.into(), hosts: hosts.collect() };
        let key = SubjectPublicKeyInfo::from_der(old.public_key().raw).map_err(failed)?;
        self.sign(&subject, &key, days)
    }

    fn sign(&self, subject: &Subject, key: &impl PublicKeyData, days: u32) -> Result<String> {
        let mut params = params(subject, self.expiry(days))?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            if subject.hosts.is_empty() { vec![ClientAuth] } else { vec![ServerAuth, ClientAuth] };
        Ok(params.signed_by(key, &self.issuer).map_err(failed)?.pem())
    }
}

fn host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.into()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    }
}
