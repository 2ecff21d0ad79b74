//! Reads a user's name and groups from the claims of a verified ID token.

use allot_model::{Digest, Name, check_principal, usable_groups};
use serde_json::Value;

use crate::{Error, Result, Settings, quote};

/// Someone whom the provider has authenticated.
#[derive(Debug)]
pub struct Person {
    /// A hash of the issuer and the subject. Unlike the name, it never passes to someone else.
    pub subject: Digest,
    pub name: Name,
    pub groups: Vec<Name>,
    /// How many of the claim's groups Allot cannot take.
    pub groups_left_out: usize,
}

impl Person {
    pub(crate) fn of(claims: &Value, settings: &Settings) -> Result<Self> {
        let text = |name: &str| {
            let value = claim(claims, name).as_str().filter(|value| !value.is_empty());
            value.ok_or_else(|| Error::Refused(format!("the ID token has no claim `{name}`")))
        };
        let name = text(&settings.user_claim)?;
        check_principal("the name", name).map_err(|invalid| Error::Refused(quote(&invalid.0)))?;
        let verified = &claims["email_verified"];
        let is_verified = verified.as_bool().or_else(|| verified.as_str()?.parse().ok());
        // Some providers copy the address into the user name.
        let is_address = name.contains('@') && claims["email"].as_str() == Some(name);
        if settings.user_claim == "email" && is_verified != Some(true)
            || is_address && is_verified == Some(false)
        {
            return Err(Error::Refused(format!("the provider has not verified the address {name}")));
        }
        let listed = match claim(claims, &settings.groups_claim) {
            Value::Array(groups) => groups.as_slice(),
            one => std::slice::from_ref(one),
        };
        // Keycloak writes a group as a path from the root.
        let listed = listed.iter().filter_map(Value::as_str).map(|it| it.strip_prefix('/').unwrap_or(it));
        let (groups, groups_left_out) = usable_groups(listed);
        let subject = Digest::of(format!("{}\0{}", settings.issuer, text("sub")?).as_bytes());
        Ok(Self { subject, name: name.into(), groups, groups_left_out })
    }
}

/// A name with dots that is not itself a claim is a path, as in `realm_access.roles`.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, key| &value[key]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(user_claim: &str, groups_claim: &str, claims: &Value) -> Result<Person> {
        let settings = Settings {
            issuer: "https://id.example".into(),
            client_id: "allot".into(),
            client_secret: None,
            ca: None,
            user_claim: user_claim.into(),
            groups_claim: groups_claim.into(),
            scopes: Vec::new(),
        };
        Person::of(claims, &settings)
    }

    #[test]
    fn an_address_is_a_name_only_once_it_is_verified() {
        let claims =
            |verified| json!({ "sub": "1", "email": "a@b.c", "upn": "a@b.c", "email_verified": verified });
        for verified in [json!(true), json!("true")] {
            assert_eq!(&*read("email", "groups", &claims(verified)).unwrap().name, "a@b.c");
        }
        assert!(read("email", "groups", &claims(Value::Null)).is_err());
        assert!(read("email", "groups", &claims(json!(false))).is_err());
        assert!(read("upn", "groups", &claims(json!(false))).is_err());
    }

    #[test]
    fn groups_may_be_one_text_or_nested_or_paths() {
        let claims =
            json!({ "sub": "1", "team": "ml", "realm": { "roles": ["/ml", "a b", "/eng/db", "ml"] } });
        let groups = |claim| {
            let person = read("sub", claim, &claims).unwrap();
            (person.groups.join(","), person.groups_left_out)
        };
        assert_eq!(groups("team"), ("ml".into(), 0));
        assert_eq!(groups("realm.roles"), ("ml,eng/db".into(), 1));
        assert_eq!(groups("absent.too"), (String::new(), 0));
    }
}
