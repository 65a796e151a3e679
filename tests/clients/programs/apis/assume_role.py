import boto3

response = boto3.client("sts").assume_role(RoleArn="arn:aws:iam::123456789012:role/reports", RoleSessionName="agent")
keys = response["Credentials"]
s3 = boto3.client(
    "s3",
    aws_access_key_id=keys["AccessKeyId"],
    aws_secret_access_key=keys["SecretAccessKey"],
    aws_session_token=keys["SessionToken"],
)
print(s3.get_object(Bucket="reports", Key="daily report.txt")["Body"].read().decode(), keys)
