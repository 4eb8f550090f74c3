apiVersion: v2
name: specserve
description: One model behind the OpenAI API, a pod for each replica
version: 0.1.0
appVersion: 0.1.0
