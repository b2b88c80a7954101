apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trustpolicies.billet.dev
spec:
  group: billet.dev
  scope: Namespaced
  names: {kind: TrustPolicy, listKind: TrustPolicyList, plural: trustpolicies, singular: trustpolicy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Attestation, type: string, jsonPath: .spec.attestation}
        - {name: Release, type: string, jsonPath: ".spec.releases[0].name"}
      schema:
        openAPIV3Schema:
          description: What hosts must prove with their TPMs. The lists of all add up, and the strictest mode counts.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                attestation: {type: string, enum: ["off", report, require]}
                releases:
                  description: What `billet trust sign` has predicted.
                  type: array
                  maxItems: 256
                  items:
                    type: object
                    required: [name, pcr11, authorities]
                    properties:
                      name: {type: string, maxLength: 128}
                      pcr11: {type: array, maxItems: 16, items: {type: string, pattern: "^[0-9a-fA-F]{64}$"}}
                      authorities: {type: array, maxItems: 16, items: {type: string, pattern: "^[0-9a-fA-F]{64}$"}}
                machines:
                  description: Machines that the server approves once they have attested. See `billet install --admit-listed`.
                  type: array
                  maxItems: 5000
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [endorsementKey, name]
                    properties:
                      endorsementKey:
                        description: The SHA-256 hash of the TPM's RSA-2048 endorsement key, as a SubjectPublicKeyInfo in DER.
                        type: string
                        pattern: "^(sha256:|0x)?([0-9a-fA-F]{2}:?){32}$"
                      name: {type: string, maxLength: 63, pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"}
                      instanceGroup: {type: string, maxLength: 63, pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"}
